"""Beam search finds transformers' beams, and the same bits whatever the engine is going through."""

import random
from dataclasses import replace

import pytest
import torch
from transformers import AutoModelForCausalLM

from lockstep.engine.errors import GenerationError, RequestError, UnavailableError
from lockstep.engine.request import Request, SamplingParams
from lockstep.engine.text.reply import Reply
from support.engines import driving, ids, random_prompt, request, search
from support.families import WRITERS
from support.models import tokenizer_in

END = 2
PROMPT = random_prompt(41, seed=1, vocabulary=360)


def their_beams(model, prompt, width, stop_tokens, **settings):
    rows = model.generate(
        torch.tensor([prompt]),
        num_beams=width,
        num_return_sequences=width,
        do_sample=False,
        eos_token_id=stop_tokens,
        pad_token_id=stop_tokens[0],
        **settings,
    )[:, len(prompt) :].tolist()
    ends = [[at for at, token in enumerate(row) if token in stop_tokens] for row in rows]
    return [row[: min(at, default=len(row)) + 1] for row, at in zip(rows, ends, strict=True)]


def probe():
    return search(PROMPT, 5, max_tokens=24, logprobs=2, prompt_logprobs=0, repetition_penalty=1.1)


def bits(outputs):
    assert not any(output.error for output in outputs)
    return [(output.prompt_tokens, output.tokens, output.finish_reason) for output in outputs]


@pytest.fixture(scope="module")
def driver(tiny_model):
    with driving(tiny_model) as running:
        yield running


@pytest.fixture(scope="module")
def oracle(tiny_model):
    return AutoModelForCausalLM.from_pretrained(tiny_model, dtype=torch.float32)


@pytest.fixture(scope="module")
def alone(driver):
    return bits(driver.run(*probe()))


@pytest.mark.parametrize("seed", range(24))
def test_finds_the_beams_of_transformers(driver, oracle, tiny_model, seed):
    rng = random.Random(seed)
    prompt, width = random_prompt(rng.randint(1, 40), seed), rng.choice([2, 3, 8])
    stops = [END, *rng.sample(range(3, 400), rng.choice([0, 20, 60]))]
    most, least = rng.choice([(1, 0), (20, 0), (20, 0), (20, 6)])
    shared = {
        "length_penalty": rng.choice([-1.0, 0.0, 1.0, 1.0, 2.0]),
        "repetition_penalty": rng.choice([1.0, 1.3]),
    }
    outputs = driver.run(
        *search(prompt, width, max_tokens=most, min_tokens=least, stop_token_ids=stops, **shared)
    )
    padding = list(range(tokenizer_in(tiny_model).token_count, oracle.config.vocab_size))
    theirs = {"max_new_tokens": most, "min_new_tokens": least, "suppress_tokens": padding}
    assert list(map(ids, outputs)) == their_beams(oracle, prompt, width, stops, **theirs, **shared)
    for output in outputs:
        assert output.finish_reason == ("stop" if ids(output)[-1] in stops else "length")


@pytest.mark.cluster
def test_finds_them_on_the_real_model(real_model):
    chat = "<|im_start|>user\nWhat is the capital of France?<|im_end|>\n<|im_start|>assistant\n"
    prompt = tokenizer_in(real_model).encode(chat)
    with driving(real_model) as driver:
        ours = list(map(ids, driver.run(*search(prompt, 4, max_tokens=16))))
        ends = sorted(driver.engine.limits.end_tokens)
    oracle = AutoModelForCausalLM.from_pretrained(real_model, dtype=torch.float32)
    assert ours == their_beams(oracle, prompt, 4, ends, max_new_tokens=16)


def test_log_probabilities_are_those_of_the_same_tokens_as_a_prompt(driver, alone):
    for prompt_tokens, tokens, _ in alone:
        whole = PROMPT + [token.id for token in tokens]
        (scored,) = driver.run(request(whole, max_tokens=0, prompt_logprobs=2))
        assert tokens == [it._replace(rank=0) for it in scored.prompt_tokens[len(PROMPT) - 1 :]]
        assert [token[:2] for token in prompt_tokens] == [
            token[:2] for token in scored.prompt_tokens[: len(PROMPT) - 1]
        ]


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"tensor_parallel_size": 3},
        {"max_num_seqs": 2},
        {"max_num_batched_tokens": 3},
        {"enable_prefix_caching": False},
        {"kv_cache_tokens": 80},
        {"kv_cache_tokens": 176},
    ],
    ids=str,
)
def test_is_the_same_in_a_crowd_on_any_engine(tiny_model, alone, settings):
    talkers = [request([7 + n], max_tokens=70, ignore_eos=True, seed=n) for n in range(3)]
    with driving(tiny_model, **settings) as driver:
        outputs = driver.run(*talkers, *probe(), *search(PROMPT[:9], 3, max_tokens=30))
        assert bits(outputs[3:8]) == alone
        assert (driver.engine.load.preemptions > 0) == ("kv_cache_tokens" in settings)
        assert driver.engine.load.kv_cache_tokens_held == 0
        assert bits(driver.run(*talkers)) == bits(outputs[:3])


def test_a_fork_takes_yuan_s_filter_state_along(tmp_path):
    WRITERS["yuan"](tmp_path)
    with driving(tmp_path, max_model_len=128) as driver:
        for output in driver.run(*search(PROMPT, 3, max_tokens=20, logprobs=0)):
            (scored,) = driver.run(request(PROMPT + ids(output), max_tokens=0, prompt_logprobs=0))
            assert output.tokens == [
                it._replace(rank=0) for it in scored.prompt_tokens[len(PROMPT) - 1 :]
            ]


@pytest.mark.parametrize("caches", [True, False])
def test_choices_share_one_search_which_computes_no_token_twice(tiny_model, monkeypatch, caches):
    with driving(tiny_model, enable_prefix_caching=caches) as driver:
        executor, spans = driver.engine.executor, []
        launch = executor.launch
        monkeypatch.setattr(
            executor, "launch", lambda step: spans.extend(c.span for c in step) or launch(step)
        )
        driver.run(*search(PROMPT, 6, max_tokens=40, ignore_eos=True))
        assert sum(span.stop - span.start for span in spans) == len(PROMPT) + 6 * 39
        assert len({span.tables[0].blocks[0] for span in spans}) == 1
        assert driver.run(request(PROMPT, max_tokens=1))[0].cached_tokens == 32 * caches


def test_goes_on_for_whoever_has_not_cancelled_and_then_stops(driver, alone):
    *others, last = probe()
    endless = search(PROMPT, 4, ignore_eos=True)
    driver.engine.submit(others + endless)
    driver.engine.cancel([each.id for each in others[1:]])
    assert bits(driver.run(last)) == alone[-1:]
    driver.engine.cancel([each.id for each in endless])
    assert bits(driver.run(others[1])) == alone[1:2]
    load = driver.engine.load
    assert (load.running, load.waiting, load.kv_cache_tokens_held) == (0, 0, 0)


def test_a_resumed_request_gets_the_rest_of_its_reply(driver, alone):
    tokens = alone[0][1]
    (output,) = driver.run(replace(probe()[0], generated=[token.id for token in tokens[:3]]))
    assert output.tokens == tokens[3:]


def test_a_stop_string_ends_a_beam_and_a_bad_word_is_in_none(driver, tiny_model):
    tokenizer = tokenizer_in(tiny_model)

    def replies(**settings):
        requests = search(
            PROMPT, 4, max_tokens=12, allowed_token_ids=[*range(100, 108)], **settings
        )
        return [
            (Reply(tokenizer, each).add(output), output)
            for each, output in zip(requests, driver.run(*requests), strict=True)
        ]

    word = replies()[0][0].text[2:4]  # two tokens, since these are single letters
    stopped = [pair for pair in replies(stop=[word], length_penalty=0) if pair[0].stop_reason]
    assert stopped
    assert all(len(output.tokens) == len(delta.text + word) for delta, output in stopped)
    assert not any(word in delta.text for delta, _ in replies(bad_words=[word]))


def test_a_choice_that_does_not_exist_fails_alone(driver):
    *found, missing = driver.run(*search(PROMPT, 3, max_tokens=1, allowed_token_ids=[7, 8]))
    assert sorted(map(ids, found)) == [[7], [8]]
    assert "allow only 2" in str(missing.error)
    assert bits(driver.run(*search(PROMPT, 2, max_tokens=0))) == [([], [], "length")] * 2


@pytest.mark.parametrize(
    ("settings", "kind"),
    [
        ({"temperature": 0.7}, RequestError),
        ({"top_k": 40}, RequestError),
        ({"grammar": 'start: "a"'}, RequestError),
        ({"allowed_token_ids": [7], "bad_token_ids": [7]}, RequestError),
        ({"logit_bias": {5: float("nan")}}, RequestError),
        ({"length_penalty": 1e9}, GenerationError),
    ],
    ids=str,
)
def test_a_bad_search_fails_alone(driver, alone, settings, kind):
    params = SamplingParams.model_construct(beam_width=2, max_tokens=9, **settings)
    outputs = driver.run(Request(PROMPT, params), *probe(), Request(PROMPT, params, choice=1))
    assert all(isinstance(outputs[index].error, kind) for index in (0, -1))
    assert bits(outputs[1:-1]) == alone


def test_a_search_says_once_that_it_has_begun(driver, monkeypatch):
    requests, announced = search(PROMPT, 2, max_tokens=5), []
    monkeypatch.setattr(driver.engine, "_on_scheduled", announced.append)
    driver.run(*requests)
    assert announced == [[request.id for request in requests]]


def test_a_broken_engine_answers_a_search_s_requests(tiny_model, monkeypatch):
    with driving(tiny_model) as driver:
        monkeypatch.setattr(driver.engine.executor.runner, "run", None)
        assert all(isinstance(each.error, UnavailableError) for each in driver.run(*probe()))
