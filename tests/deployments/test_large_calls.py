"""Large requests and replies, with a scripted model: the loop keeps turning, in little memory."""

import asyncio
import json
import tracemalloc
from types import SimpleNamespace
from unittest import mock

import pytest

from lockstep.deployments.config import ModelConfig
from lockstep.deployments.frontend import replies
from lockstep.deployments.frontend.context import RequestContext
from lockstep.deployments.frontend.served_model import ServedModel
from lockstep.deployments.http import bodies as http
from lockstep.deployments.protocols.openai.chat import Chat
from lockstep.deployments.protocols.openai.completions import Completion
from lockstep.deployments.protocols.openai.schema import ChatBody, CompletionBody
from lockstep.deployments.protocols.triton.ensemble import Inference
from lockstep.deployments.protocols.triton.inputs import Inputs
from lockstep.deployments.protocols.triton.tensors import padded
from lockstep.deployments.routing.input_processor import InputProcessor
from lockstep.engine.errors import RequestError
from lockstep.engine.limits import ModelLimits
from lockstep.engine.request import Candidate, Output, Token
from lockstep.engine.text.reply import Reply
from support.loops import on_a_loop

CONTEXT = 20_000
TEA = "Boil the water, warm the pot, and wait for four minutes. "


class ScriptedGeneration:
    """Each reply counts up from token 1000, and comes all at once."""

    fingerprint = ""

    def __init__(self, tokenizer, requests):
        self.replies = [Reply(tokenizer, request) for request in requests]

    async def stream(self):
        for index, reply in enumerate(self.replies):
            params = reply.request.params
            others = tuple(Candidate(2000 + at, -1.0 - at) for at in range(params.logprobs or 0))
            tokens = [Token(1000 + at, -0.5, others) for at in range(params.max_tokens)]
            yield {index: reply.add(Output("", tokens, finish_reason="length"))}


class ScriptedModel(ServedModel):
    def generate(self, requests):
        return ScriptedGeneration(self.tokenizer, requests)


@pytest.fixture(scope="module")
def model(real_model):
    config = ModelConfig(model=str(real_model))
    router, version = (
        SimpleNamespace(config=config),
        SimpleNamespace(input_processor=InputProcessor(config)),
    )
    limits = ModelLimits(49_152, CONTEXT, frozenset([2]))
    return ScriptedModel(router, version, limits, RequestContext("id", ""))


async def chat(model, **fields):
    return await (await Chat.prepare(model, ChatBody(**{"messages": "Hi"} | fields))).respond()


async def writes_of(response):
    messages = []

    async def send(message):
        messages.append(message)

    await response({"type": "http", "asgi": {"spec_version": "2.4"}}, None, send)
    return [message["body"] for message in messages[1:]]


@pytest.mark.parametrize("stream", [False, True])
@on_a_loop
async def test_a_large_reply_is_written_between_turns_of_the_loop(model, stream):
    async def count_turns():
        while True:
            turns.append(await asyncio.sleep(0))

    turns, counter = [], asyncio.create_task(count_turns())
    response = await chat(model, max_tokens=1000, logprobs=True, top_logprobs=20, stream=stream)
    writes = await writes_of(response)
    counter.cancel()

    content = b"".join(writes)
    assert max(map(len, writes)) < 2**19 < len(content)
    assert len(turns) >= len(content) // 2**18
    assert stream or response.headers["content-length"] == str(len(content))
    reply = content.split(b"\n\n")[1].removeprefix(b"data: ") if stream else content
    entries = json.loads(reply)["choices"][0]["logprobs"]["content"]
    spelled = map(model.tokenizer.bytes_of, range(1000, 2000))
    assert [bytes(entry["bytes"]) for entry in entries] == list(spelled)
    assert [other["logprob"] for other in entries[-1]["top_logprobs"]] == [*range(-1, -21, -1)]


@on_a_loop
async def test_a_whole_reply_takes_little_more_memory_than_its_bytes(model):
    await chat(model, max_tokens=1)
    tracemalloc.start()
    try:
        response = await chat(model, n=4, max_tokens=400, logprobs=True, top_logprobs=20)
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak_bytes < 1.25 * int(response.headers["content-length"]) + 2**20


@on_a_loop
async def test_a_chat_s_message_and_logprobs_have_a_refusal(model):
    (content,) = await writes_of(await chat(model, max_tokens=1, logprobs=True))
    (choice,) = json.loads(content)["choices"]
    assert (choice["message"]["refusal"], choice["logprobs"]["refusal"]) == (None, None)


@on_a_loop
async def test_a_reply_is_refused_as_soon_as_it_is_sure_to_be_over_a_limit(model, monkeypatch):
    wide = {"n": 128, "logprobs": True, "top_logprobs": 20}
    with (
        mock.patch.object(ScriptedGeneration, "stream", side_effect=AssertionError),
        pytest.raises(RequestError, match=r"5376000 tokens.*stream it"),
    ):
        await chat(model, max_tokens=2000, ignore_eos=True, **wide)

    monkeypatch.setattr(replies, "MAX_REPLY_ENTRIES", 100)
    with pytest.raises(RequestError, match="at least 126 tokens"):
        await chat(model, max_tokens=2, **wide)
    assert await writes_of(await chat(model, max_tokens=2, stream=True, **wide))

    monkeypatch.setattr(http, "MAX_REPLY_BYTES", 100)
    with pytest.raises(RequestError, match="over the limit of 100 bytes"):
        await chat(model, max_tokens=2)


@on_a_loop
async def test_a_small_request_cannot_multiply_into_a_huge_reply(model):
    row = Inputs(text_input=TEA * 3000, max_tokens=1, num_return_sequences=128)
    with pytest.raises(RequestError, match="text_input would put over"):
        await Inference.prepare(model, [row])
    with pytest.raises(RequestError, match="long and short rows apart"):
        padded([range(200_000), *[[1]] * 127], int)
    longest = max(range(49_152), key=lambda token: len(model.tokenizer.bytes_of(token)))
    with pytest.raises(RequestError, match="tokens would put over"):
        await model.decode([longest] * 2**20, "tokens", skip_special_tokens=False)


@pytest.mark.parametrize(("call", "field"), [(Completion, "prompt"), (Chat, "messages")])
@on_a_loop
async def test_a_text_far_over_the_context_is_refused_from_its_beginning(model, call, field):
    schema, text = CompletionBody if call is Completion else ChatBody, TEA * 25_000
    with (
        mock.patch.object(model.tokenizer, "encode", wraps=model.tokenizer.encode) as encode,
        pytest.raises(RequestError, match=f"characters.*{CONTEXT} tokens") as refusal,
    ):
        await call.prepare(model, schema(**{field: text}))
    assert refusal.value.field == field
    assert 0 < sum(len(each.args[0]) for each in encode.call_args_list) < len(text) / 5


@on_a_loop
async def test_a_long_text_of_few_tokens_or_one_to_be_cut_is_taken(model):
    for fields in {"prompt": " " * 200_000}, {"prompt": TEA * 3000, "truncate_prompt_tokens": 5}:
        call = await Completion.prepare(model, CompletionBody(**fields))
        assert len(call.generation.replies[0].request.prompt) < CONTEXT


@on_a_loop
async def test_a_long_body_is_refused_as_a_short_one_is():
    for padding in (b"", b" " * 2**17):
        with pytest.raises(RequestError, match="the request body: invalid JSON"):
            await http.parse_body(b'{"prompt": %b' % padding, CompletionBody)
        with pytest.raises(RequestError, match="n: input should be greater"):
            await http.parse_body(b'{"prompt": "a", "n": 0%b}' % padding, CompletionBody)


@on_a_loop
async def test_no_keep_alive_comment_falls_within_an_event(monkeypatch):
    async def slow_writes():
        for write in (b"data: 1", b"2\n\n", b"data: 3\n\n"):
            yield write
            await asyncio.sleep(0.02)

    monkeypatch.setattr(http, "_KEEP_ALIVE_S", 0.002)
    content = b"".join(await writes_of(http.EventStream(slow_writes())))
    assert content.startswith(b"data: 12\n\n")


@pytest.mark.parametrize("field", ["tools", "guided_json"])
@on_a_loop
async def test_schemas_with_too_many_values_are_refused(field):
    schema = {"properties": {"a": {"enum": [1] * 2**17}}}
    tools = [{"function": {"name": name, "parameters": schema}} for name in "fg"]
    fields = {"messages": "Hi", field: tools if field == "tools" else {"anyOf": [schema] * 2}}
    with pytest.raises(RequestError, match=f"{field} holds over 262144 values"):
        await http.parse_body(json.dumps(fields).encode(), ChatBody)
