import codecs
import json
import socket
from urllib.parse import unquote, urlsplit

import openai
import pytest

from lockstep.deployments.http.bodies import MAX_BODY_BYTES

HELLO = [{"role": "user", "content": "Hello"}]


@pytest.mark.parametrize("stream", [False, True])
def test_a_prompt_past_the_context_is_refused_before_any_stream_opens(fast_server, stream):
    with pytest.raises(openai.BadRequestError, match=r"9000 tokens.*8192 tokens"):
        fast_server.complete(" tea" * 9000, stream=stream)


def test_bad_token_ids_are_named_while_another_stream_goes_on(fast_server):
    fields = {"max_tokens": 300, "seed": 1, "ignore_eos": True}
    stream = fast_server.complete("Once", stream=True, **fields)
    for token in (49_152, -1):
        for field, value in [
            ("logit_bias", {token: 1}),
            ("stop_token_ids", [token]),
            ("prompt", [5, token]),
        ]:
            with pytest.raises(openai.BadRequestError) as caught:
                fast_server.complete(**{"prompt": "Once", "min_tokens": 2, field: value})
            assert caught.value.param == field
    assert "".join(chunk.choices[0].text for chunk in stream) == fast_server.text("Once", **fields)


@pytest.mark.parametrize(
    "fields",
    [
        {"temperature": -1},
        {"temperature": float("nan")},
        {"top_p": 1.5},
        {"max_tokens": -1},
        {"max_tokens": 10**30},
        {"min_tokens": 17},
        {"n": 0},
        {"seed": 2**64},
        {"repetition_penalty": 0},
        {"logprobs": 101},
        {"stop": ["x"] * 1000},
        {"stop": [""]},
        {"logit_bias": {"tea": 1}},
        {"prompt": ""},
        {"prompt": [1, "tea"]},
        {"prompt": None},
        {"logit_bias": dict.fromkeys(range(5000), 1)},
        {"prompt": ["Hi", ""]},
        {"suffix": "end"},
        {"temprature": 0.5},
        {"maxTokens": 5},
        {"typical_p": 0.5},
        {"tools": [{}]},
    ],
    ids=lambda fields: str(fields)[:40],
)
def test_a_bad_field_is_named(fast_server, fields):
    response = fast_server.http.post(
        "/v1/completions", content=json.dumps({"prompt": "Hi"} | fields)
    )
    error, (field,) = response.json()["error"], fields
    assert (response.status_code, error["type"]) == (400, "invalid_request_error")
    assert error["param"].startswith(field)
    assert field in error["message"]


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"messages": []}, "messages"),
        ({"messages": [{"role": "wizard", "content": "Hi"}]}, "messages[0].role"),
        ({"messages": [*HELLO, {"role": "user"}]}, "messages[1].content"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "messages[0]"),
        ({"messages": [{"role": "user", "content": [{"type": "file"}]}]}, "messages[0].content"),
        ({"messages": HELLO, "mm_processor_kwargs": {"size": 9}}, "mm_processor_kwargs"),
        ({"messages": HELLO, "top_logprobs": 2}, "top_logprobs"),
        ({"messages": HELLO, "max_completion_tokens": 9000}, "max_completion_tokens"),
    ],
)
def test_a_bad_chat_field_is_named(fast_server, fields, param):
    response = fast_server.http.post("/v1/chat/completions", json=fields)
    assert (response.status_code, response.json()["error"]["param"]) == (400, param)


@pytest.mark.parametrize(
    "body", [b"", b"{", b"[]", b"\xff\xfe", b"[" * 100_000, b'{"prompt": "\\ud800"}'], ids=len
)
def test_a_body_that_is_not_a_json_object_is_refused(fast_server, body):
    response = fast_server.http.post("/v1/completions", content=body)
    assert response.status_code == 400
    assert "the request body" in response.json()["error"]["message"]


def test_a_body_saved_on_windows_with_nulls_means_the_same(fast_server):
    body = codecs.BOM_UTF8 + b'{\r\n"prompt": "Hi", "seed": 1, "stop": null, "top_p": null}\r\n\r\n'
    reply = fast_server.http.post("/v1/completions", content=body).json()
    assert reply["choices"][0]["text"] == fast_server.text("Hi", seed=1)


def test_an_oversized_body_is_refused_before_it_is_even_sent(fast_server):
    address = urlsplit(fast_server.url)
    with socket.create_connection((address.hostname, address.port), timeout=60) as connection:
        connection.sendall(
            b"POST /v1/completions HTTP/1.1\r\nHost: x\r\nContent-Length: 999999999\r\n\r\n"
        )
        assert connection.recv(100).startswith(b"HTTP/1.1 413")


def test_an_oversized_body_of_unstated_length_is_refused(fast_server):
    pieces = (b" " * 2**20 for _ in range(MAX_BODY_BYTES // 2**20 + 1))
    assert fast_server.http.post("/v1/completions", content=pieces).status_code == 413


def test_a_text_that_cannot_fit_is_refused_without_being_tokenised(fast_server):
    for ask in (fast_server.complete, fast_server.chat):
        with pytest.raises(openai.BadRequestError, match="characters"):
            ask("tea " * 1_000_000)


def test_an_unknown_model_or_route_is_an_openai_error(fast_server):
    with pytest.raises(openai.NotFoundError, match="this server has org/fast"):
        fast_server.client.completions.create(model="other", prompt="Hi")
    assert (
        "no route GET /v1/nothing" in fast_server.http.get("/v1/nothing").json()["error"]["message"]
    )
    assert fast_server.http.get("/v1/completions").status_code == 405


def test_a_reply_that_would_be_huge_is_refused(fast_server):
    with pytest.raises(openai.BadRequestError, match="over the limit of 2000000"):
        fast_server.complete([100] * 8000, n=128, echo=True, logprobs=5, max_tokens=0)


def test_fields_that_ask_for_nothing_are_accepted(fast_server):
    idle = {"tools": [], "tool_choice": "auto", "metadata": {"a": "b"}, "user": "u", "store": False}
    assert fast_server.chat("Hi", max_tokens=1, **idle).usage.completion_tokens == 1


def test_unknown_fields_pass_and_are_named_in_a_header(fast_server):
    message = {"role": "user", "content": "Hi", "标签": 1}
    body = {"messages": [message], "max_tokens": 1, "store": True, "trace": "a", "stream": True}
    response = fast_server.http.post("/v1/chat/completions", json=body)
    assert unquote(response.headers["x-lockstep-ignored"]) == "trace, messages.标签"
    many = fast_server.http.post("/v1/chat/completions", json=body | dict.fromkeys(range(999), 1))
    assert "over 64 fields are unknown" in many.json()["error"]["message"]


def test_a_prompt_past_the_context_has_openai_s_code(fast_server):
    for fields in {"prompt": " tea" * 9000}, {"prompt": "Hi", "max_new_tokens": 9000}:
        error = fast_server.http.post("/v1/completions", json=fields).json()["error"]
        assert (error["code"], error["param"]) == ("context_length_exceeded", list(fields)[-1])


def test_transformers_spellings_are_honoured(fast_server):
    greedy = fast_server.text("Hi", max_new_tokens=5, do_sample=False, temperature=0.7)
    assert greedy == fast_server.text("Hi", max_tokens=5, temperature=0)
    searched = fast_server.text("Hi", max_tokens=5, use_beam_search=True, best_of=3)
    assert fast_server.text("Hi", max_tokens=5, num_beams=3) == searched
