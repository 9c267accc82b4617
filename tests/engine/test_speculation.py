"""Drafts change no bit, save steps when they are right, and stop when they cannot pay."""

import random
import re
from contextlib import contextmanager
from itertools import product

import pytest
import torch
from transformers import AutoModelForCausalLM

from lockstep.engine.errors import RequestError, StartupError
from lockstep.engine.request import Request, SamplingParams
from lockstep.engine.scheduling.step import Chunk, Draft, Span, Step
from lockstep.engine.speculation.estimates import RowCost
from lockstep.engine.text.grammars import json_grammar, regex_grammar
from support.engines import driving, ids, random_prompt, request, search
from support.families import WRITERS
from support.models import write_tiny_llama

pytestmark = pytest.mark.usefixtures("forked_followers")

FEW = [8, 9]  # a reply of only these soon repeats itself, though never for long


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """Its first layer does most of its work, so that layer alone guesses fairly well."""
    folder = write_tiny_llama(tmp_path_factory.mktemp("model"), num_hidden_layers=16)
    deep = AutoModelForCausalLM.from_pretrained(folder)
    for layer in deep.model.layers[1:]:
        layer.self_attn.o_proj.weight.data *= 0.02
        layer.mlp.down_proj.weight.data *= 0.02
    deep.save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def draft(model, tmp_path_factory):
    folder = write_tiny_llama(tmp_path_factory.mktemp("draft"))
    AutoModelForCausalLM.from_pretrained(model, num_hidden_layers=1).save_pretrained(folder)
    return str(folder)


def traffic():
    """Groups of requests that run together."""
    rng, groups = random.Random(0), []
    for number in range(10):
        settings = [
            {"max_tokens": rng.choice([2, 17, 60, 60]), "logprobs": rng.choice([None, 0, 3])}
            | rng.choice([{"temperature": 0}, {}, {"temperature": 0.7, "top_k": 9, "top_p": 0.9}])
            | rng.choice([{}, {"repetition_penalty": 1.2, "frequency_penalty": 0.1}])
            | rng.choice([{"prompt_logprobs": 1}, {"allowed_token_ids": FEW}])
            | rng.choice([{}, {}, {"stop_token_ids": [9, *range(100, 140)]}])
            for _ in range(rng.choice([1, 1, 3]))
        ]
        groups.append(
            [
                request(
                    random_prompt(rng.randint(1, 40), seed=number),
                    seed=seed,
                    min_tokens=each["max_tokens"] // 2,
                    **each,
                )
                for seed, each in enumerate(settings)
            ]
        )
    awkward = [
        request([5], max_tokens=40, seed=0, allowed_token_ids=[100, 101], bad_words=["aaa"]),
        request([5], max_tokens=40, seed=0, grammar=regex_grammar("[ab]{30}")),
        *search([5], 2, max_tokens=30, allowed_token_ids=FEW),
    ]
    return [*groups, [*awkward, request([5], max_tokens=60, seed=0, allowed_token_ids=FEW)]]


def bits(driver):
    outputs = [output for group in traffic() for output in driver.run(*group)]
    assert not any(output.error for output in outputs)
    assert driver.engine.load.kv_cache_tokens_held == 0
    return [(output.prompt_tokens, output.tokens, output.finish_reason) for output in outputs]


@pytest.fixture(scope="module")
def plain(model):
    with driving(model, prompt_lookup=False) as driver:
        return bits(driver)


@contextmanager
def watching(model, **settings):
    """Also yields the steps as they are launched."""
    with driving(model, **settings) as driver:
        steps, launch = [], driver.engine.executor.launch
        driver.engine.executor.launch = lambda step: steps.append(step) or launch(step)
        yield driver, steps


@pytest.mark.parametrize(
    ("sources", "settings"),
    [
        *(
            (source, settings)
            for source in ("lookup", "draft")
            for settings in (
                {"max_num_seqs": 1},
                {"max_num_batched_tokens": 5},
                {"kv_cache_tokens": 112},
                {"num_speculative_tokens": 32, "enforce_eager": True},
            )
        ),
        ("lookup and draft", {"tensor_parallel_size": 2}),
        ("lookup and draft", {"pipeline_parallel_size": 2}),
    ],
    ids=str,
)
def test_changes_no_bit(model, draft, plain, sources, settings):
    proposers = {"prompt_lookup": "lookup" in sources}
    proposers |= {"draft_model": draft} if "draft" in sources else {}
    with driving(model, **proposers, **settings) as driver:
        assert bits(driver) == plain
        assert 20 < driver.engine.load.accepted_tokens < driver.engine.load.guessed_tokens


@pytest.mark.parametrize("settings", [{"temperature": 0}, {"seed": 1, "frequency_penalty": 1}])
def test_a_draft_that_equals_the_model_is_always_right(model, settings, monkeypatch):
    """So its cache, its noise and its penalties all keep in step, through chunks and preemption."""
    with driving(
        model,
        draft_model=str(model),
        prompt_lookup=False,
        max_num_batched_tokens=16,
        kv_cache_tokens=192,
    ) as driver:
        monkeypatch.setattr(driver.engine.speculation._proposers[-1], "_step_cost", 0.01)
        prompts = [random_prompt(50, seed) for seed in range(2)]
        driver.run(*(request(each, max_tokens=90, ignore_eos=True, **settings) for each in prompts))
        assert driver.engine.load.preemptions > 0
        assert driver.engine.load.accepted_tokens == driver.engine.load.guessed_tokens > 100


def test_a_reply_that_repeats_itself_takes_few_steps_and_ends_with_the_context(tiny_model):
    with watching(tiny_model, prompt_lookup=True, max_model_len=200) as (driver, steps):
        assert driver.tokens([5], allowed_token_ids=[7]) == [7] * 199
        assert len(steps) < 35


def test_a_full_batch_makes_no_drafts(model, draft):
    with driving(model, prompt_lookup=True, draft_model=draft) as driver:
        driver.run(*(request([n], max_tokens=40, allowed_token_ids=[7]) for n in range(8)))
        assert driver.engine.load.guessed_tokens == 0


@pytest.mark.parametrize("source", ["lookup", "draft"])
def test_drafts_that_miss_grow_rare_and_come_back_when_they_would_hit(tiny_model, tmp_path, source):
    small = {"hidden_size": 24, "intermediate_size": 8, "num_hidden_layers": 1}
    stranger = str(write_tiny_llama(tmp_path, **small))
    # Whichever three the reply ends in, the prompt has them, followed by a token that is banned.
    allowed = [7, 8, 9, 10, 11]
    misleading = [token for three in product(allowed, repeat=3) for token in (*three, 50)] + [51]
    proposer, prompt, misses = {
        "lookup": (
            {"prompt_lookup": True},
            misleading,
            {"allowed_token_ids": allowed, "temperature": 99},
        ),
        "draft": (
            {"draft_model": stranger, "prompt_lookup": False},
            [5],
            {"top_k": 3, "ignore_eos": True},
        ),
    }[source]
    with watching(tiny_model, **proposer) as (driver, steps):
        for seed in range(50):
            driver.tokens(prompt, max_tokens=10, seed=seed, **misses)
        assert sum(bool(chunk.draft) for (chunk,) in steps) < 0.1 * len(steps)

        accepted = driver.engine.load.accepted_tokens
        driver.tokens([5], max_tokens=400, allowed_token_ids=[7])
        assert driver.engine.load.accepted_tokens - accepted > 250


def test_a_cancelled_or_failed_request_leaves_the_others_their_tokens(model, draft):
    def bystander():
        return request([5], max_tokens=80, seed=1, ignore_eos=True)

    with driving(model, prompt_lookup=True, draft_model=draft) as driver:
        (alone,) = driver.run(bystander())
        driver.engine.submit([endless := request([6], allowed_token_ids=[7])])
        broken = SamplingParams.model_construct(max_tokens=50, logit_bias={5: torch.nan})
        failed, beside = driver.run(Request([7], broken), bystander())
        driver.engine.cancel([endless.id])
        assert isinstance(failed.error, RequestError)
        assert ids(alone) == ids(beside) == ids(driver.run(bystander())[0])
        assert driver.engine.load.kv_cache_tokens_held == 0


def test_models_that_cannot_speculate_are_refused(tiny_model, real_model, tmp_path):
    WRITERS["yuan"](tmp_path)
    for folder, settings, cause in [
        (tmp_path, {"draft_model": str(tiny_model)}, "cannot speculate"),
        (real_model, {"draft_model": str(tiny_model)}, "--draft-model: it has .* tokens"),
        (tiny_model, {"draft_model": str(real_model)}, "--draft-model: its vocabulary differs"),
        (tiny_model, {"draft_model": "./nowhere"}, "--draft-model: there is no folder"),
    ]:
        with pytest.raises(StartupError, match=cause), driving(folder, **settings):
            pass


def test_a_model_that_cannot_forget_a_token_does_not_speculate_by_default(tmp_path):
    WRITERS["yuan"](tmp_path)
    with driving(tmp_path) as driver:
        assert driver.tokens([5], max_tokens=40, allowed_token_ids=[7]) == [7] * 40
        assert driver.engine.load.guessed_tokens == 0


def constrained():
    """Drafts that a rule forces, allows and forbids, and replies that end inside a draft."""
    keys = {f"a rather long key {n}": {"enum": [True, "yes", 17]} for n in range(3)}
    schema = {"type": "object", "properties": keys, "required": list(keys)}
    rules = [
        {"grammar": json_grammar(schema | {"additionalProperties": False})},
        {"grammar": regex_grammar("(abcabc[abd]){2,9}")},
        {"grammar": regex_grammar("[ab]{25}c[ab]{25}"), "logprobs": 2},
        {"grammar": regex_grammar("[ab]{60}"), "bad_words": ["abab", "bbbb"]},
        {"allowed_token_ids": [100, 101], "bad_words": ["aaaa", "abba"]},
    ]
    return [
        request([5, 6], max_tokens=70, seed=seed, temperature=seed % 3, **each)
        for seed in range(4)
        for each in rules
    ]


@pytest.mark.parametrize("source", ["lookup", "draft"])
def test_drafts_under_grammars_and_bans_change_no_bit(model, draft, source):
    def replies(**settings):
        with driving(model, max_num_seqs=2, **settings) as driver:
            outputs = driver.run(*constrained())
            said = [(it.tokens, it.finish_reason, str(it.error)) for it in outputs]
            return said, driver.engine.load

    drafted, load = replies(**({"draft_model": draft} if source == "draft" else {}))
    assert drafted == replies(prompt_lookup=False)[0]
    assert 100 < load.accepted_tokens < load.guessed_tokens


def test_what_a_grammar_forces_takes_few_steps(tiny_model):
    text = "Nothing in this sentence was ever said before, by a quick brown fox."
    with watching(tiny_model) as (driver, steps):
        tokens = driver.tokens([5], grammar=regex_grammar(re.escape(text)))
        assert driver.engine.load.accepted_tokens == driver.engine.load.guessed_tokens
        assert len(steps) < len(tokens) / 3


@pytest.mark.parametrize("true_cost", [0.05, 0.9])
def test_the_cost_of_a_row_is_learnt_from_the_clock(true_cost):
    def step(rows):
        draft = Draft(rows, [7] * rows) if rows else None
        return Step([Chunk(request([5]), Span(0, 9, 10 + rows), None, range(0), True, (), draft)])

    cost = RowCost(guess=0.125)
    for now in range(1, 200):
        rows = now % 3 * 2
        stall_s = 5 * (now == 100)
        cost.observe(step(rows), 0.01 * (1 + rows * true_cost) + stall_s, 0, now)
    assert cost.at(200) == pytest.approx(true_cost, abs=0.015)
    assert cost.at(20_000) == pytest.approx(0.125, abs=0.001)


@pytest.mark.parametrize("stops", [False, True])
def test_a_dead_end_in_a_draft_counts_only_if_the_reply_reaches_it(tiny_model, stops):
    """The grammar forces a token that is banned."""

    def reply(**settings):
        with driving(tiny_model, **settings) as driver:
            tokenizer = driver.engine.executor.sampler.tokenizer
            *said, banned = tokenizer.encode("zqxjkvbwm", False)
            rules = {"grammar": regex_grammar("zqxjkvbwm"), "bad_token_ids": [banned]}
            ends = said[-2:-1] * stops
            (output,) = driver.run(request([5], stop_token_ids=ends, seed=0, **rules))
            return (ids(output), output.finish_reason, str(output.error)), driver.engine.load

    drafted, load = reply()
    assert drafted == reply(prompt_lookup=False)[0]
    assert load.accepted_tokens and ("ban every token" in drafted[2]) != stops
