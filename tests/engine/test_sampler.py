import shutil
import threading
import weakref
from unittest import mock

import pytest
from llguidance import LLParserLimits

from lockstep.engine.request import Request
from lockstep.engine.text import grammars
from lockstep.engine.text.grammars import regex_grammar
from support.engines import driving, ids, request
from support.models import edit_json, tokenizer_in

PROMPT = [1, 300, 310, 320]
END = 2


@pytest.fixture(scope="module")
def driver(tiny_model):
    with driving(tiny_model) as running:
        yield running


def test_a_bias_forces_or_forbids_a_token(driver):
    (first,) = driver.tokens(PROMPT, max_tokens=1, temperature=0)
    assert driver.tokens(PROMPT, max_tokens=3, logit_bias={77: 100}) == [77] * 3
    assert first not in driver.tokens(PROMPT, max_tokens=9, temperature=0, logit_bias={first: -100})


def test_only_allowed_tokens_are_drawn_and_bans_still_hold(driver):
    settings = {"allowed_token_ids": [7, 9, 9, 300], "max_tokens": 60, "temperature": 99, "seed": 0}
    assert set(driver.tokens(PROMPT, logit_bias={8: 100}, **settings)) == {7, 9, 300}
    assert set(driver.tokens(PROMPT, bad_token_ids=[9], **settings)) == {7, 300}
    (refused,) = driver.run(request(PROMPT, allowed_token_ids=[7, 10**6]))
    assert refused.error.field == "allowed_token_ids"


def test_end_tokens_wait_for_min_tokens_and_yield_to_ignore_eos(driver):
    eager = {"max_tokens": 9, "logit_bias": {END: 100}}
    assert driver.tokens(PROMPT, **eager) == [END]
    assert driver.tokens(PROMPT, min_tokens=4, **eager).index(END) == 4
    assert driver.tokens(PROMPT, ignore_eos=True, **eager) == [END] * 9


def test_stop_ids_wait_for_min_tokens_but_hold_under_ignore_eos(driver):
    eager = {"max_tokens": 9, "logit_bias": {77: 100}, "stop_token_ids": [77], "ignore_eos": True}
    assert driver.tokens(PROMPT, **eager) == [77]
    assert driver.tokens(PROMPT, min_tokens=2, **eager).index(77) == 2


def test_every_end_token_that_the_checkpoint_names_counts(tiny_model, tmp_path):
    folder = shutil.copytree(tiny_model, tmp_path / "model")
    edit_json(folder / "config.json", eos_token_id=50)
    edit_json(folder / "generation_config.json", eos_token_id=[51, 52])
    with driving(folder) as driver:
        for token in (END, 50, 51, 52):
            assert driver.tokens(PROMPT, max_tokens=5, logit_bias={token: 100}) == [token]


def test_logprobs_come_before_biases_penalties_and_temperature(driver):
    plain, bent = driver.run(
        request(PROMPT, max_tokens=1, logprobs=20),
        request(
            PROMPT,
            max_tokens=1,
            logprobs=20,
            temperature=0.1,
            logit_bias={77: 50},
            repetition_penalty=2,
        ),
    )
    assert ids(bent) == [77]
    assert bent.tokens[0].alternatives == plain.tokens[0].alternatives
    assert bent.tokens[0].logprob < -1


def test_padding_beyond_the_tokenizer_is_never_drawn(driver, tiny_model):
    tokens = driver.tokens(PROMPT, max_tokens=1000, temperature=1000, ignore_eos=True, seed=0)
    assert max(tokens) < tokenizer_in(tiny_model).token_count
    assert len(set(tokens)) > 300


def test_without_max_tokens_a_reply_ends_with_the_context(driver):
    (output,) = driver.run(request([5] * 1000, ignore_eos=True))
    assert (len(output.tokens), output.finish_reason) == (24, "length")


def test_a_request_holds_its_compiled_grammar_and_its_choices_share_it(driver, monkeypatch):
    sampler, compilers = driver.engine.executor.sampler, []
    compile = sampler.grammars.compile

    def forgetful(grammar):
        compilers.append(threading.current_thread().name)
        return compile(grammar)

    monkeypatch.setattr(sampler.grammars, "compile", forgetful)
    first = request(PROMPT, grammar=regex_grammar("[a-z]{9}"), bad_words=["e"])
    sampler.prepare(first.params)
    outputs = driver.run(*(Request(PROMPT, first.params, choice) for choice in range(3)))
    assert [output.finish_reason for output in outputs] == ["stop"] * 3
    assert compilers and not any(name.startswith("lockstep-step") for name in compilers)


def test_what_was_compiled_goes_with_its_settings(driver):
    params = request(PROMPT, bad_words=["e"]).params
    words = weakref.ref(driver.engine.executor.sampler.prepare(params).rules.words)
    assert words() is not None
    del params
    assert words() is None


def test_replies_that_fill_a_grammar_s_lexer_between_them_are_unharmed(driver, monkeypatch):
    def replies():
        first = request(PROMPT, grammar=regex_grammar(r"[a-z ]*e[a-z ]{40}\."), **settings)
        outputs = driver.run(*(Request(PROMPT, first.params, choice) for choice in range(12)))
        return [(output.error, output.tokens) for output in outputs]

    settings = {"max_tokens": 30, "seed": 0, "temperature": 9}
    expected, compile = replies(), driver.engine.executor.sampler.grammars.compile
    compile.cache_clear()
    monkeypatch.setattr(grammars, "_PARSER_LIMITS", LLParserLimits(max_lexer_states=2000))
    monkeypatch.setattr(grammars, "LLMatcher", compiled := mock.Mock(wraps=grammars.LLMatcher))
    assert replies() == expected
    assert compiled.call_count > 1
    compile.cache_clear()
