"""When the leader plans its next step."""

import threading
import time
from unittest import mock

import pytest

from lockstep.engine.text.grammars import regex_grammar
from support.engines import driving, random_prompt, request


def test_a_request_that_arrives_during_a_long_step_is_in_the_next(tiny_model, monkeypatch):
    first, second = (
        request(random_prompt(40, seed), max_tokens=3, ignore_eos=True) for seed in (1, 2)
    )
    steps = []
    with driving(tiny_model, prompt_lookup=False) as driver:
        launch = driver.engine.executor.launch

        def interrupted(step):
            steps.append({chunk.request.id for chunk in step})
            if len(steps) == 1:
                time.sleep(0.1)  # time to plan ahead, for a loop that would
                driver.engine.submit([second])
            return launch(step)

        monkeypatch.setattr(driver.engine.executor, "launch", interrupted)
        driver.run(first)
    assert steps[:2] == [{first.id}, {first.id, second.id}]


@pytest.mark.parametrize(
    "limit", [{"grammar": regex_grammar("[a-z]{99}")}, {"bad_words": ["ab"], "ignore_eos": True}]
)
def test_a_request_that_reads_its_reply_is_in_every_step_and_planned_ahead(
    tiny_model, monkeypatch, limit
):
    plain = request([5, 6], max_tokens=900, ignore_eos=True)  # outlasts compiling the grammar
    limited, again = (request([7], max_tokens=12, seed=3, **limit) for _ in range(2))
    steps = []
    with driving(tiny_model, prompt_lookup=False) as driver:
        executor = driver.engine.executor
        launch = executor.launch
        monkeypatch.setattr(executor, "launch", lambda step: steps.append(step) or launch(step))
        ahead = driver.run(limited, plain)[0]

        chunks = [{each.request.id: each for each in step}.get(limited.id) for step in steps]
        first = next(at for at, chunk in enumerate(chunks) if chunk)
        assert [each.lacks_last_token for each in chunks[first : first + 12]] == [False] + [
            True
        ] * 11

        monkeypatch.setattr(driver.engine, "_awaits", lambda step: True)
        assert driver.run(again)[0].tokens == ahead.tokens


def test_masks_are_filled_while_the_forward_pass_runs(tiny_model, monkeypatch):
    meeting = threading.Barrier(2, timeout=30)

    def once_both_are_under_way(work):
        return lambda *arguments: (meeting.wait(), work(*arguments))[1]

    with driving(tiny_model, prompt_lookup=False) as driver:
        executor = driver.engine.executor
        for owner, name in (
            (executor.runner, "_compute_logits"),
            (executor.sampler.grammars, "fill"),
        ):
            monkeypatch.setattr(owner, name, once_both_are_under_way(getattr(owner, name)))
        assert len(driver.tokens([5], max_tokens=4, grammar=regex_grammar("[a-z]{99}"))) == 4


def test_the_step_planned_past_a_grammar_s_end_does_not_break_up_the_batch(tiny_model, monkeypatch):
    with driving(tiny_model, prompt_lookup=False) as driver:
        sampler = driver.engine.executor.sampler
        monkeypatch.setattr(driver.engine.executor, "_isolates_failures", False)
        monkeypatch.setattr(sampler, "sample", spy := mock.Mock(wraps=sampler.sample))
        tokens = driver.tokens([5], grammar=regex_grammar("ab"))
        driver.tokens([5], max_tokens=1)
        assert (driver.engine.failure, spy.call_count) == (None, len(tokens) + 2)
