"""A bad request fails alone, even when validation missed it."""

import threading
from unittest import mock

import psutil
import pytest
import torch

from lockstep.engine.devices.device import Gpu
from lockstep.engine.errors import GenerationError, RequestError, UnavailableError
from lockstep.engine.request import Request, SamplingParams
from lockstep.engine.text.grammars import Constraint, regex_grammar
from support.engines import driving, random_prompt, request

PROMPT = random_prompt(40, seed=1)


def bystander():
    mix = {"repetition_penalty": 1.002, "top_k": 40, "top_p": 0.8}
    return request(PROMPT, max_tokens=30, seed=1, ignore_eos=True, logprobs=1, **mix)


def unvalidated(prompt=PROMPT, **settings):
    return Request(prompt, SamplingParams.model_construct(max_tokens=9, **settings))


@pytest.fixture(scope="class", params=[("float32", 1), ("bfloat16", 2)], ids=str)
def driver(request, tiny_model):
    dtype, size = request.param
    with driving(tiny_model, dtype=dtype, tensor_parallel_size=size) as running:
        yield running


def assert_fails_alone(driver, culprit, kind):
    before, failed, after = driver.run(bystander(), culprit, bystander())
    assert isinstance(failed.error, kind)
    assert len(before.tokens) == 30
    assert before.tokens == after.tokens == driver.run(bystander())[0].tokens
    assert driver.engine.load.kv_cache_tokens_held == 0


class TestFailsAlone:
    @pytest.mark.parametrize(
        ("culprit", "kind"),
        [
            (unvalidated([]), RequestError),
            (unvalidated([10**6]), RequestError),
            (unvalidated(logit_bias={-1: 1.0}), RequestError),
            (unvalidated([1.5]), GenerationError),
            (unvalidated(temperature="warm"), GenerationError),
            (unvalidated(top_k=2**40), GenerationError),
            (unvalidated(logit_bias={5: float("nan")}), RequestError),
            (unvalidated(min_tokens=[1]), GenerationError),
            (unvalidated(bad_words=[7]), GenerationError),
            (unvalidated(logprobs="all"), GenerationError),
            (unvalidated(prompt_logprobs="all"), GenerationError),
        ],
    )
    def test_a_malformed_request(self, driver, culprit, kind):
        assert_fails_alone(driver, culprit, kind)

    def test_a_request_that_bans_every_token(self, driver):
        everything = list(range(driver.engine.limits.vocabulary_size))
        assert_fails_alone(
            driver, unvalidated(min_tokens=2, stop_token_ids=everything), RequestError
        )

    def test_logits_that_are_not_finite_are_not_blamed_on_the_request(self, driver, monkeypatch):
        culprit, sampler = unvalidated(), driver.engine.executor.sampler
        sample = sampler.sample

        def poisoned(logits, chunks, masks):
            logits[[chunk.request is culprit for chunk in chunks]] = float("nan")
            return sample(logits, chunks, masks)

        monkeypatch.setattr(sampler, "sample", poisoned)
        assert_fails_alone(driver, culprit, GenerationError)

    def test_a_fault_in_one_grammar(self, driver, monkeypatch):
        after = Constraint.after

        def faulty(constraint, reply):
            if len(reply) > 2 and reply[0] == 101:
                raise RuntimeError("a planted fault")
            return after(constraint, reply)

        monkeypatch.setattr(Constraint, "after", faulty)
        common = {"grammar": regex_grammar("(?s).{99}"), "max_tokens": 9, "temperature": 0}
        culprit, other = (
            request(PROMPT, logit_bias={token: 100}, **common) for token in (101, 100)
        )
        failed, spared = driver.run(culprit, other)
        assert (type(failed.error), len(spared.tokens)) == (GenerationError, 9)

    def test_a_fault_in_filling_all_masks_spares_those_with_none(self, driver, monkeypatch):
        monkeypatch.setattr(driver.engine.executor.sampler.grammars, "fill", None)
        assert_fails_alone(driver, unvalidated(bad_token_ids=[5]), GenerationError)

    def test_a_fault_in_sampling_partway_through_a_reply(self, driver, monkeypatch):
        culprit, sampler = unvalidated(ignore_eos=True), driver.engine.executor.sampler
        sample = sampler.sample

        def faulty(logits, chunks, masks):
            if any(chunk.request is culprit and chunk.span.stop > 44 for chunk in chunks):
                raise RuntimeError("a planted fault")
            return sample(logits, chunks, masks)

        monkeypatch.setattr(sampler, "sample", faulty)
        assert_fails_alone(driver, culprit, GenerationError)


def test_a_broken_engine_answers_everyone_instead_of_hanging(tiny_model, monkeypatch):
    with driving(tiny_model) as driver:
        monkeypatch.setattr(driver.engine.executor.runner, "run", None)
        for output in driver.run(bystander(), bystander()) + driver.run(bystander()):
            assert isinstance(output.error, UnavailableError)
        assert driver.engine.failure is not None


@pytest.mark.parametrize("shared_memory", [True, False])
def test_a_rank_that_dies_mid_step_ends_the_wait_for_it(
    tiny_model, forked_followers, shared_memory
):
    with driving(tiny_model, tensor_parallel_size=2, shared_memory=shared_memory) as driver:
        (follower,) = map(psutil.Process, forked_followers.pids)
        follower.suspend()
        threading.Timer(0.3, follower.kill).start()
        assert isinstance(driver.run(bystander())[0].error, UnavailableError)


def test_a_broken_group_is_aborted_since_leaving_it_would_wait(tiny_model, forked_followers):
    with (
        mock.patch("torch.distributed.destroy_process_group") as leave,
        driving(tiny_model, tensor_parallel_size=2) as driver,
    ):
        driver.engine.executor.runner.run = None
        assert isinstance(driver.run(bystander())[0].error, UnavailableError)
    assert not leave.called
    assert not torch.distributed.is_initialized()


def test_a_step_that_hangs_becomes_an_error(tiny_model, monkeypatch):
    release = threading.Event()
    with driving(tiny_model, step_timeout=0.2) as driver:
        monkeypatch.setattr(driver.engine.executor, "launch", lambda step: release.wait(60))
        assert "did not finish in 0.2 s" in str(driver.run(bystander())[0].error)
    release.set()


def test_a_gpu_that_never_reaches_its_fence_becomes_an_error():
    stuck = {
        "get_device_capability.return_value": (9, 0),
        "Event.return_value.query.return_value": False,
    }
    with mock.patch("torch.cuda", **stuck), pytest.raises(TimeoutError):
        Gpu(0, timeout_s=0.01).fence()()
