"""TRL's own clients read what they need, and every reply names its weights."""

from unittest import mock

import pytest

MESSAGES = [{"role": "user", "content": "Hello"}]


@pytest.fixture
def trl(fast_server):
    """It asks for vLLM, which it needs only to broadcast."""
    from trl.generation import vllm_client

    with mock.patch.object(vllm_client, "is_vllm_available", return_value=True):
        return vllm_client.VLLMClient(fast_server.url)


def test_its_rollouts_and_its_teacher_s_scores_agree_to_the_bit(trl):
    rollouts = trl.generate(["Once", "Twice"], n=2, max_tokens=6)
    prompts = [prompt for prompt in rollouts["prompt_ids"] for _ in range(2)]
    wholes = [a + b for a, b in zip(prompts, rollouts["completion_ids"], strict=True)]
    scored = trl.get_sequence_logprobs(wholes, list(map(len, prompts)), top_logprobs=100)
    assert scored["actual_logprobs"] == rollouts["logprobs"]
    assert scored["actual_token_ids"] == rollouts["logprob_token_ids"]
    best = scored["logprobs"][0][0]
    assert (len(best), best) == (100, sorted(best, reverse=True))


def test_its_chats_get_their_ids(trl, fast_server):
    rollouts = trl.chat([MESSAGES], max_tokens=4, logprobs=2)
    expected = fast_server.http.post("/tokenize", json={"messages": MESSAGES}).json()["tokens"]
    assert rollouts["prompt_ids"] == [expected]
    assert all(
        map(list.__contains__, rollouts["logprob_token_ids"][0], rollouts["completion_ids"][0])
    )


def test_it_learns_that_this_server_cannot_be_changed(trl, fast_server):
    info = trl.get_server_info()
    assert (info["lora_config"], info["weight_transfer_config"], trl.get_world_size()) == (
        None,
        None,
        1,
    )
    assert info["model_config"]["logprobs_mode"] == "raw_logprobs"
    for route, body, flag in [
        ("/pause", {}, "--enable-weight-updates"),
        ("/update_weights_from_disk", {"model_path": "/"}, "--enable-weight-updates"),
        ("/v1/load_lora_adapter", {"lora_name": "a", "lora_path": "/"}, "--enable-lora"),
    ]:
        answer = fast_server.http.post(route, json=body)
        assert (answer.status_code, flag in answer.text) == (404, True)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("route", "body"),
    [
        ("/v1/completions", {"prompt": "a"}),
        ("/v1/chat/completions", {"messages": MESSAGES, "max_tokens": 2}),
        ("/v1/messages", {"messages": MESSAGES, "max_tokens": 2}),
        ("/v1/responses", {"input": "a", "max_output_tokens": 16}),
        ("/v2/models/ensemble/generate", {"text_input": "a", "max_tokens": 2}),
    ],
)
def test_every_reply_names_its_weights(fast_server, route, body, stream):
    version = fast_server.http.get("/server_info").json()["weight_version"]
    suffix = "_stream" * (stream and route.startswith("/v2"))
    answer = fast_server.http.post(route + suffix, json=body | {"stream": stream})
    assert f'"weight_version":"{version}"' in answer.text
    assert stream or answer.headers["x-lockstep-weight-version"] == version


def test_tools_that_a_trainer_parses_itself_are_in_the_prompt(fast_server):
    tools = [{"type": "function", "function": {"name": "forecast"}}]
    body = {"tools": tools, "tool_choice": "none", "max_tokens": 1, "return_token_ids": True}
    hidden, shown = (
        fast_server.chat(MESSAGES, return_tokens_as_token_ids=flag, **body).prompt_token_ids
        for flag in (False, True)
    )
    texts = [
        fast_server.http.post("/detokenize", json={"tokens": it}).text for it in (hidden, shown)
    ]
    assert ["forecast" in text for text in texts] == [False, True]
