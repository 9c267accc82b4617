"""The fields that vLLM and LMDeploy add to OpenAI's, and OpenAI's own `best_of`."""

from statistics import mean

import pytest

from support.servers import wait_until

TEA = "Here is how to make tea:"


def post(server, route, **fields):
    return server.http.post(f"/v1/{route}", json={"max_tokens": 4} | fields)


def test_a_reply_is_named_after_its_request(fast_server):
    response = post(fast_server, "completions", prompt=TEA)
    assert response.json()["id"] == f"cmpl-{response.headers['x-request-id']}"
    assert fast_server.chat("Hi", max_tokens=1, session_id=77).id == "chatcmpl-77"
    assert {chunk.id for chunk in fast_server.complete(TEA, True, request_id="mine")} == {
        "cmpl-mine"
    }
    wait_until(lambda: 'request_id="mine"' in fast_server.log, seconds=30)


def test_a_truncated_prompt_keeps_its_end(fast_server):
    cut = fast_server.complete(TEA, truncate_prompt_tokens=3, seed=1, echo=True)
    assert cut.choices[0].text == fast_server.text(" make tea:", seed=1, echo=True)
    fitted = fast_server.chat("tea " * 9000, truncate_prompt_tokens=-1, max_tokens=8180, stop=" ")
    assert fitted.usage.prompt_tokens == 12


def test_prompt_logprobs_are_those_of_an_echo(fast_server):
    chat = fast_server.chat("Hi", max_tokens=1, prompt_logprobs=2, return_token_ids=True)
    tokens = chat.choices[0].prompt_token_ids
    choice = fast_server.complete(
        tokens, max_tokens=0, echo=True, logprobs=0, prompt_logprobs=2
    ).choices[0]
    first, *rest = choice.prompt_logprobs
    assert (first, chat.prompt_logprobs) == (None, choice.prompt_logprobs)
    own = [entries[str(token)]["logprob"] for entries, token in zip(rest, tokens[1:], strict=True)]
    assert own == choice.logprobs.token_logprobs[1:]
    assert all(sorted(each["rank"] for each in entries.values())[:2] == [1, 2] for entries in rest)
    assert {len(top) for top in choice.logprobs.top_logprobs[1:]} == {1}


def test_best_of_keeps_each_prompt_s_likeliest_samples(fast_server):
    fields = {"prompt": [TEA, "A boat"], "seed": 2, "max_tokens": 6}
    every, best = (
        fast_server.complete(n=5, logprobs=0, **fields),
        fast_server.complete(n=2, best_of=5, **fields),
    )
    every.choices.sort(key=lambda each: (each.index // 5, -mean(each.logprobs.token_logprobs)))
    expected = [every.choices[place].text for place in (0, 1, 5, 6)]
    assert [(each.index, each.text) for each in best.choices] == list(enumerate(expected))
    assert best.usage.total_tokens == every.usage.total_tokens


def test_lmdeploy_s_spellings_and_allowed_tokens(fast_server):
    fields = {
        "messages": "Hi",
        "logit_bias": {2: 100},
        "allowed_token_ids": [2, 900],
        "priority": -1,
    }
    fields |= {
        "do_preprocess": True,
        "enable_thinking": False,
        "spaces_between_special_tokens": True,
    }
    reply = post(
        fast_server, "chat/completions", min_new_tokens=2, return_token_ids=True, **fields
    ).json()
    assert reply["choices"][0]["token_ids"] == [900, 900, 2]


@pytest.mark.parametrize(
    "fields",
    [
        {"best_of": 1, "n": 2},
        {"best_of": 2, "stream": True},
        {"prompt_logprobs": 1, "stream": True},
        {"truncate_prompt_tokens": 0},
        {"length_penalty": 2},
        {"n": 65, "use_beam_search": True},
        {"temperature": 0.7, "n": 2, "use_beam_search": True},
        {"use_beam_search": True, "n": 2, "response_format": {"type": "json_object"}},
        {"min_new_tokens": 5},
        {"request_id": "two\nlines"},
        {"do_preprocess": False},
        {"guided_regex": "("},
        {"guided_regex": "a", "guided_choice": ["a"]},
        {"guided_grammar": "root ::= a"},
        {"spaces_between_special_tokens": True, "skip_special_tokens": False},
    ],
    ids=str,
)
@pytest.mark.parametrize(
    ("route", "prompt"), [("completions", "prompt"), ("chat/completions", "messages")]
)
def test_what_cannot_be_honoured_is_refused_by_name(fast_server, route, prompt, fields):
    response = post(fast_server, route, **{prompt: "Hi"}, **fields)
    assert (response.status_code, response.json()["error"]["param"]) == (400, next(iter(fields)))
