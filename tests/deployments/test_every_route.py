"""What must hold whichever protocol asks. Requests go together, so that they share their steps."""

import json
from concurrent.futures import ThreadPoolExecutor
from itertools import product

import pytest

from support.routes import CHAT, CONTINUING, STREAMED, TRITON, RefusedError, ask

TEA = "Here is how to make tea:"
BOAT = "A good name for a boat is"
EVERY = CONTINUING + CHAT
BUT_YUAN = [route for route in EVERY if route != "yuan"]  # it has no stop list, bans or penalties


def together(function, *choices):
    """The result of every combination, by its arguments."""
    cases = list(product(*choices))
    with ThreadPoolExecutor(32) as pool:
        return dict(zip(cases, pool.map(lambda case: function(*case), cases), strict=True))


@pytest.mark.parametrize(
    ("routes", "settings"),
    [
        (CONTINUING, {"temperature": 0}),
        (CONTINUING, {"temperature": 0.9, "top_k": 40, "top_p": 0.8, "seed": 7}),
        (
            ["completions", *TRITON],
            {"repetition_penalty": 1.002, "top_k": 40, "top_p": 0.8, "seed": 7, "min_tokens": 9}
            | {"presence_penalty": 0.5, "frequency_penalty": 0.5, "bad_words": ["the"]},
        ),
    ],
)
def test_the_same_settings_give_the_same_reply(fast_server, routes, settings):
    answers = together(
        lambda route: ask(fast_server, route, TEA, max_tokens=16, **settings), routes
    )
    alone = fast_server.text(TEA, max_tokens=16, **settings)
    assert {answer.text for answer in answers.values()} == {alone}


def test_the_same_search_finds_the_same_best_reply(fast_server):
    search = {"max_tokens": 6, "length_penalty": 1.0}
    choices = fast_server.complete(
        [TEA, TEA], use_beam_search=True, n=2, best_of=3, **search
    ).choices
    best, second, *again = (choice.text for choice in choices)
    assert (again, best != second) == ([best, second], True)
    assert ask(fast_server, "yuan", TEA, beam_width=3, **search).text == best
    assert ask(fast_server, "infer", TEA, beam_width=3, **search).pieces[:2] == [best, second]


def test_temperature_alone_samples_and_zero_is_a_seed(fast_server):
    def sample(route, seed):
        return ask(fast_server, route, BOAT, max_tokens=6, temperature=1.0, seed=seed).text

    texts = together(sample, ["completions", "generate", "infer", "yuan"], range(6))
    assert all(text == texts["completions", seed] for (_, seed), text in texts.items())
    assert len(set(texts.values())) > 3


def test_without_a_seed_replies_vary_and_each_returns_the_seed_that_replays_it(fast_server):
    def sample(route, **seed):
        return ask(fast_server, route, BOAT, max_tokens=6, temperature=1.0, **seed)

    first = together(lambda route, _: sample(route), EVERY, range(2))
    assert len({answer.seed for answer in first.values()}) == len(first)
    assert len({answer.text for answer in first.values()}) > len(EVERY)
    again = together(lambda route: sample(route, seed=first[route, 0].seed), EVERY)
    assert all(answer.text == first[route, 0].text for (route,), answer in again.items())


def test_a_reply_ends_at_its_own_first_stop_string(fast_server):
    greedy = {"max_tokens": 20, "temperature": 0}
    wholes = {
        route: ask(fast_server, route, TEA, **greedy).text for route in ("completions", "chat")
    }

    def check(route, part):
        whole = wholes["chat" if route in CHAT else "completions"]
        stop = whole[slice(*part)]
        expected = whole[: whole.index(stop) + len(stop) * (route in TRITON)]  # Triton keeps it
        assert ask(fast_server, route, TEA, stop=["how to make", stop], **greedy).text == expected

    together(check, BUT_YUAN, [(21, 24), (9, 27)])


def test_characters_arrive_whole_wherever_a_reply_is_cut(server):
    def cut(route, max_tokens):
        return ask(server, route, "鬱蒼🦜 " * 12, max_tokens=max_tokens, temperature=0).text

    texts = together(cut, [*STREAMED, "completions", "chat", "yuan"], range(1, 7))
    for (route, max_tokens), text in texts.items():
        assert text == texts["chat" if route in CHAT else "completions", max_tokens]
        assert "\ufffd" not in text[:-1]
    assert any(text.endswith("\ufffd") for text in texts.values())


def test_a_banned_word_never_appears(server):
    def says_it(route, seed, word):
        settings = {"max_tokens": 6, "temperature": 0.5, "seed": seed, "bad_words": [word]}
        return "water" in ask(server, route, "water water water water", **settings).text

    said = together(says_it, ["chat", "generate streamed", "infer"], range(3), ["water", "wine"])
    assert {word for (_, _, word), is_said in said.items() if is_said} == {"wine"}


@pytest.mark.parametrize("route", EVERY)
def test_a_prompt_past_the_context_is_refused_with_both_lengths(fast_server, route):
    with pytest.raises(RefusedError, match=r"90\d\d tokens.*8192 tokens"):
        ask(fast_server, route, " tea" * 9000, max_tokens=1)


@pytest.mark.parametrize(
    ("route", "field", "holding"),
    [
        ("chat streamed", "logit_bias", lambda token: {token: 1}),
        *(
            ("chat streamed", field, lambda token: [token])
            for field in ("stop_token_ids", "bad_token_ids", "allowed_token_ids")
        ),
        *((route, "end_id", int) for route in TRITON),
        ("yuan", "stop_token", int),
    ],
)
@pytest.mark.parametrize("token", [49_152, -2])
def test_a_token_outside_the_vocabulary_is_refused_by_name(
    fast_server, route, field, holding, token
):
    with pytest.raises(RefusedError, match=f"{field} holds the token id {token}"):
        ask(fast_server, route, TEA, max_tokens=2, **{field: holding(token)})


def held_to(route, schema):
    if route in TRITON:
        kind = {"guided_decoding_guide_type": "json_schema"}
        return kind | {"guided_decoding_guide": json.dumps(schema)}
    return {"structured_outputs": {"json": schema}}


@pytest.mark.parametrize(
    ("schema", "reason"),
    [
        ({"type": "colour"}, "colour"),
        ({"$ref": "#/$defs/absent"}, "absent"),
        ({"enum": []}, "(?i)unsatisfiable"),
        ({"properties": {"a": {"pattern": "("}}}, "#/properties/a/pattern"),
    ],
)
def test_a_bad_schema_is_refused_with_the_reason(fast_server, schema, reason):
    for route in BUT_YUAN:
        with pytest.raises(RefusedError, match=reason):
            ask(fast_server, route, TEA, max_tokens=9, **held_to(route, schema))


def test_json_never_loops_on_whitespace(fast_server):
    schema = {"properties": {"hot": {"type": "boolean"}}, "required": ["hot"]}
    schema |= {"type": "object", "additionalProperties": False}
    (newline,) = fast_server.http.post("/tokenize", json={"prompt": "\n"}).json()["tokens"]

    def reply(route):
        by_word = {"embedding_bias_words": "\n", "embedding_bias_weights": 20.0}
        bias = by_word if route in TRITON else {"logit_bias": {newline: 20}}
        return ask(fast_server, route, TEA, max_tokens=60, **bias, **held_to(route, schema)).text

    assert set(together(reply, BUT_YUAN).values()) <= {'{"hot": true}', '{"hot": false}'}
