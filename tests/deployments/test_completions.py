"""/v1/completions, through the real `openai` client."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from support.models import REAL_MODEL, library_tokenizer_in, oracle_logprobs
from support.servers import hanging_request, wait_until

TEA = "Here is how to make tea:"
GREEDY = {"max_tokens": 40, "temperature": 0}
BOAT = "A good name for a boat is"


@pytest.fixture(scope="module")
def tea(fast_server):
    return fast_server.complete(TEA, logprobs=0, **GREEDY).choices[0]


def test_the_model_is_listed_and_healthy(server):
    assert server.model == server.client.models.retrieve(REAL_MODEL).id == REAL_MODEL
    assert server.http.get("/health").status_code == 200
    assert "kernels: C++" in server.log


def test_a_stream_has_the_same_text_one_finish_and_then_usage(fast_server, tea):
    *chunks, last = fast_server.complete(
        TEA, stream=True, stream_options={"include_usage": True}, **GREEDY
    )
    assert "".join(chunk.choices[0].text for chunk in chunks) == tea.text
    assert [chunk.choices[0].finish_reason for chunk in chunks] == [None] * (len(chunks) - 1) + [
        "length"
    ]
    assert len({(chunk.id, chunk.created) for chunk in [*chunks, last]}) == 1
    assert (last.choices, last.usage.prompt_tokens, last.usage.completion_tokens) == ([], 7, 40)


def test_no_part_of_a_stop_string_leaks_into_a_stream(fast_server, tea):
    tokens, offsets = tea.logprobs.tokens, tea.logprobs.text_offset
    first = next(n for n in range(4, 36) if len(tokens[n]) > 2 and len(tokens[n + 3]) > 2)
    stop = tea.text[offsets[first] + 2 : offsets[first + 3] + 2]
    before = tea.text[: tea.text.index(stop)]

    whole = fast_server.complete(TEA, stop=stop, **GREEDY)
    assert (whole.choices[0].text, whole.choices[0].finish_reason) == (before, "stop")
    assert whole.usage.completion_tokens == first + 4
    assert "".join(fast_server.pieces(TEA, stop=[stop, "never said"], **GREEDY)) == before
    assert (
        fast_server.text(TEA, stop=stop, include_stop_str_in_output=True, **GREEDY) == before + stop
    )


def test_a_stop_string_that_spells_a_control_token_stops_on_it(fast_server):
    choice = fast_server.complete(TEA, stop="<|im_start|>", logit_bias={1: 100}).choices[0]
    assert (choice.text, choice.finish_reason, choice.stop_reason) == ("", "stop", "<|im_start|>")


@pytest.mark.parametrize("max_tokens", range(1, 13))
def test_characters_arrive_whole(server, real_model, max_tokens):
    prompt, fields = "鬱蒼🦜 " * 12, {"max_tokens": max_tokens, "temperature": 0}
    choice = server.complete(prompt, return_token_ids=True, **fields).choices[0]
    decoded = library_tokenizer_in(real_model).decode(choice.prompt_token_ids + choice.token_ids)
    assert prompt + choice.text == decoded
    assert "".join(server.pieces(prompt, **fields)) == choice.text
    assert "\ufffd" not in choice.text[:-1]


def test_unseeded_requests_vary_and_return_a_seed_that_replays_them(fast_server):
    replies = [fast_server.complete(BOAT) for _ in range(10)]
    assert len({reply.choices[0].text for reply in replies}) > 5
    assert fast_server.text(BOAT, seed=replies[3].seed) == replies[3].choices[0].text


def test_zero_is_a_seed_and_temperature_alone_samples(fast_server):
    assert fast_server.text(BOAT, seed=0) == fast_server.text(BOAT, seed=0)
    assert len({fast_server.text(BOAT, temperature=0.8, seed=seed) for seed in range(1, 11)}) > 5


def test_prompts_and_n_are_numbered_in_order_and_each_is_as_it_would_be_alone(fast_server):
    together = fast_server.complete([TEA, BOAT], n=3, seed=5, ignore_eos=True)
    alone = [
        c.text
        for p in (TEA, BOAT)
        for c in fast_server.complete(p, n=3, seed=5, ignore_eos=True).choices
    ]
    assert [(choice.index, choice.text) for choice in together.choices] == list(enumerate(alone))
    assert len(set(alone)) == 6
    assert alone[0] == fast_server.text(TEA, seed=5, ignore_eos=True)
    assert (together.usage.prompt_tokens, together.usage.completion_tokens) == (14, 96)


def test_neighbours_change_no_bit(fast_server):
    def probe():
        return fast_server.complete(TEA, max_tokens=64, seed=3, logprobs=5).choices[0]

    alone = probe()
    with ThreadPoolExecutor(7) as pool:
        neighbours = [
            pool.submit(fast_server.text, BOAT * (1 + 9 * n), max_tokens=20 * n + 1)
            for n in range(7)
        ]
        assert probe() == alone
    assert not any(neighbour.exception() for neighbour in neighbours)


def test_a_prompt_is_scored_even_when_it_is_cached(fast_server, fast_model):
    prompt = "\nThe ferry leaves at noon, and the tide turns an hour later. " * 3
    prompt += fast_server.text(prompt, max_tokens=4, temperature=0)  # so some tokens are likely
    first, second = (
        fast_server.complete(
            prompt, echo=True, logprobs=2, max_tokens=0, return_token_ids=True
        ).choices[0]
        for _ in range(2)
    )
    assert first == second
    scores, tokens = first.logprobs, first.prompt_token_ids
    assert first.text == "".join(scores.tokens) == prompt
    assert all(
        prompt.startswith(*pair) for pair in zip(scores.tokens, scores.text_offset, strict=True)
    )
    assert (scores.token_logprobs[0], scores.top_logprobs[0]) == (None, None)
    assert {len(top) for top in scores.top_logprobs[1:]} == {2, 3}
    expected = oracle_logprobs(fast_model, tokens)[range(len(tokens) - 1), tokens[1:]]
    assert (torch.tensor(scores.token_logprobs[1:]) - expected).abs().max() < 3e-4


def test_an_echo_is_the_prompt_as_typed_streamed_or_not(fast_server):
    prompt, fields = "<|im_start|>user\nHi", {"echo": True, "logprobs": 0, "seed": 1}
    choice = fast_server.complete(prompt, **fields).choices[0]
    assert choice.text.startswith(prompt)
    assert "".join(fast_server.pieces(prompt, **fields)) == choice.text
    assert fast_server.text(prompt, echo=True, max_tokens=0) == prompt


def test_a_shared_prefix_is_reported_unless_the_salt_differs(fast_server):
    def cached(**fields):
        return fast_server.complete(
            [900] * 40, max_tokens=1, **fields
        ).usage.prompt_tokens_details.cached_tokens

    assert [cached(), cached(), cached(cache_salt="another tenant")] == [0, 32, 0]


@pytest.mark.parametrize("seed", [None, -1])
def test_a_repeated_prompt_gets_different_replies(fast_server, seed):
    first, second = (fast_server.complete([BOAT] * 4, seed=seed, ignore_eos=True) for _ in range(2))
    assert len({choice.text for choice in first.choices + second.choices}) == 8


def test_an_echo_keeps_characters_that_the_tokenizer_drops(fast_server):
    assert fast_server.text("a\x04\x06b", echo=True, max_tokens=0) == "a\x04\x06b"


def test_one_call_leaves_slots_for_others(fast_server):
    with hanging_request(
        fast_server, prompt=["A", "B", "C"], n=128, max_tokens=500, ignore_eos=True
    ):
        wait_until(lambda: fast_server.gauge("running") >= 128)
        assert fast_server.complete(TEA, max_tokens=1).usage.completion_tokens == 1
        assert (fast_server.gauge("running"), fast_server.gauge("waiting")) == (128, 0)
    wait_until(fast_server.is_idle)
    assert len(fast_server.complete(["A", "B", "C"], n=100, max_tokens=1).choices) == 300


def test_a_banned_word_appears_under_no_tokenisation(server):
    prompt, fields = "water water water\nwater water", {"n": 20, "seed": 1, "max_tokens": 12}
    assert any("water" in choice.text for choice in server.complete(prompt, **fields).choices)
    pieces = server.http.post("/tokenize", json={"prompt": "w\na\nt\ne\nr\nwat\ner"}).json()[
        "tokens"
    ]
    tempted = dict.fromkeys(set(pieces[::2]), 8)
    for bias in ({}, tempted):
        banned = server.complete(prompt, bad_words=["water"], logit_bias=bias, **fields)
        assert not any("water" in choice.text for choice in banned.choices)
    assert banned.choices[0].text == server.text(
        prompt, bad_words=["water"], logit_bias=tempted, **fields | {"n": 1}
    )


def test_text_can_be_tokenised_and_back(fast_server):
    def post(route, **body):
        return fast_server.http.post(route, json=body).json()

    tokens = post("/tokenize", prompt="鬱蒼 tea<|im_end|>", return_token_strs=True)
    assert (tokens["token_strs"][-2:], tokens["max_model_len"]) == ([" tea", "<|im_end|>"], 8192)
    assert post("/detokenize", tokens=tokens["tokens"]) == {"prompt": "鬱蒼 tea<|im_end|>"}
    assert post("/detokenize", tokens=[-1])["error"]["param"] == "tokens"
    chat = post("/tokenize", messages=[{"role": "user", "content": "Hi"}])
    assert chat["count"] == fast_server.chat("Hi", max_tokens=1).usage.prompt_tokens
    assert post("/v1/encode", input=["Hi"], do_preprocess=True) == {
        "input_ids": [chat["tokens"]],
        "length": [chat["count"]],
    }
