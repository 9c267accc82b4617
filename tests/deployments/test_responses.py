"""`/v1/responses`, through the real `openai` client, and its store."""

import asyncio
import time
from typing import Literal

import openai
import pydantic
import pytest
from openai.types.responses import Response, ResponseStreamEvent

from lockstep.deployments.frontend.errors import NotFoundError
from lockstep.deployments.protocols.responses import store
from lockstep.deployments.protocols.responses.items import as_messages
from lockstep.deployments.protocols.responses.schema import ResponsesBody
from lockstep.deployments.protocols.responses.store import ResponseStore, Stored, fresh_response_id

EVENT = pydantic.TypeAdapter(ResponseStreamEvent)
BREW = {
    "type": "function",
    "name": "brew",
    "parameters": {"properties": {"cups": {"const": 2}}, "required": ["cups"]},
}


def both_ways(server, asked="Make me some tea.", **fields):
    """Each event and the whole must fit the client's own types, and say the same."""
    fields = {
        "model": server.model,
        "input": asked,
        "max_output_tokens": 12,
        "extra_body": {"seed": 1},
    } | fields
    whole = Response.model_validate(server.client.responses.create(**fields).to_dict())
    with server.client.responses.stream(**fields) as stream:
        events = list(stream)
    for event in events:
        EVENT.validate_python(event.to_dict(warnings=False))
    assert [event.sequence_number for event in events] == list(range(len(events)))
    done = [event.item for event in events if event.type == "response.output_item.done"]
    assert [item.id for item in done] == [item.id for item in events[-1].response.output]
    assert events[-1].type == f"response.{whole.status}"

    def text_of(item):
        return (
            item.content[0].text
            if item.type == "message"
            else getattr(item, "arguments", None) or item.input
        )

    streamed = "".join(event.delta for event in events if event.type.endswith(".delta"))
    assert streamed == "".join(map(text_of, done)) == "".join(map(text_of, whole.output))
    return whole


def test_a_response_is_the_chat_completion_of_the_same_conversation(fast_server):
    first = both_ways(fast_server, "Hi", instructions="Be brief.")
    asked = [{"role": "user", "content": "Hi"}]
    chat = fast_server.chat(
        [{"role": "system", "content": "Be brief."}, *asked], max_tokens=12, seed=1
    )
    assert (first.output_text, first.status) == (chat.choices[0].message.content, "incomplete")
    assert first.usage.total_tokens == chat.usage.total_tokens

    more = {"role": "user", "content": "And?"}
    said = {"role": "assistant", "content": first.output_text}
    expected = (
        fast_server.chat([*asked, said, more], max_tokens=12, seed=1).choices[0].message.content
    )
    referred = {"type": "item_reference", "id": first.output[0].id}
    assert both_ways(fast_server, "And?", previous_response_id=first.id).output_text == expected
    assert both_ways(fast_server, [*asked, *first.output, more]).output_text == expected
    assert both_ways(fast_server, [*asked, referred, more]).output_text == expected


def test_a_response_is_kept_until_it_is_deleted_unless_told_otherwise(fast_server):
    responses, fields = fast_server.client.responses, {"input": "Hi", "max_output_tokens": 2}
    kept, dropped = (responses.create(store=store, **fields) for store in (True, False))
    assert responses.retrieve(kept.id) == kept
    responses.delete(kept.id)
    for gone in kept.id, dropped.id, "resp_":
        with pytest.raises(openai.NotFoundError, match="previous_response_id"):
            responses.create(previous_response_id=gone, **fields)


def test_function_custom_and_namespaced_tools_are_called(fast_server):
    patch = {
        "type": "custom",
        "name": "patch",
        "format": {"type": "grammar", "syntax": "regex", "definition": "a+"},
    }
    tools = [
        {"type": "namespace", "name": "home", "description": "", "tools": [BREW]},
        patch,
        {"type": "web_search"},
    ]
    fields = {
        "tools": tools[:1],
        "tool_choice": "required",
        "parallel_tool_calls": False,
        "max_output_tokens": 99,
    }
    called = both_ways(fast_server, **fields)
    (call,) = called.output
    assert (call.namespace, call.name, call.arguments) == ("home", "brew", '{"cups": 2}')
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "Hot."}
    fields |= {
        "tools": tools,
        "tool_choice": {"type": "custom", "name": "patch"},
        "max_output_tokens": 60,
    }
    (custom,) = both_ways(fast_server, [result], previous_response_id=called.id, **fields).output
    assert (custom.type, custom.name) == ("custom_tool_call", "patch")
    headers = fast_server.http.post("/v1/responses", json={"input": "Hi"} | fields).headers
    assert (headers["x-lockstep-ignored"], headers["x-lockstep-unenforced"]) == (
        "tools.web_search",
        "patch#/format",
    )


def test_a_response_is_parsed_into_its_format(fast_server):
    class Tea(pydantic.BaseModel):
        kind: Literal["green"]

    assert fast_server.client.responses.parse(input="Hi", text_format=Tea).output_parsed == Tea(
        kind="green"
    )


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"input": []}, "input"),
        ({"input": [{"type": "computer_call"}]}, "input[0]"),
        ({"input": [{"role": "user", "content": [{"type": "input_image"}]}]}, "input"),
        ({"tools": [BREW, BREW]}, "tools"),
        ({"tools": [BREW, {"type": "function", "function": BREW}]}, "tools[1]"),
        ({"tools": [BREW | {"name": "a b"}]}, "tools"),
        ({"text": {"format": {"type": "json_schema"}}}, "text.format.schema"),
        ({"background": True}, "background"),
        ({"max_output_tokens": 9000}, "max_output_tokens"),
    ],
    ids=str,
)
def test_a_bad_field_is_named(fast_server, fields, param):
    response = fast_server.http.post("/v1/responses", json={"input": "Hi"} | fields)
    assert (response.status_code, response.json()["error"]["param"]) == (400, param)


def test_all_that_the_assistant_says_before_a_result_is_one_message():
    thoughts = [{"type": "reasoning", "summary": [{"text": text}]} for text in "ab"]
    call = {"type": "function_call", "call_id": "1", "name": "brew"}
    items = [*thoughts, call, {"role": "assistant", "content": "c"}]
    (message,) = as_messages(ResponsesBody(input=items).input)
    assert (message.reasoning_content, message.content, len(message.tool_calls)) == ("a\nb", "c", 1)


class Memory(dict):
    put = dict.__setitem__

    def keys(self, prefix):
        return [key for key in self if key.startswith(prefix)]

    def delete_all(self, prefix):
        for key in self.keys(prefix):
            del self[key]


def test_stored_responses_are_bounded_expire_and_belong_to_their_key(monkeypatch):
    monkeypatch.setattr(store, "MAX_STORED_BYTES", 3500)
    one, another = ResponseStore(memory := Memory()), ResponseStore(memory)
    one.lifetime_s = another.lifetime_s = 60
    ids = []
    for _ in range(5):
        ids.append(fresh_response_id())
        asyncio.run(one.put("ann", Stored({"id": ids[-1]}, ["a" * 1000])))
        time.sleep(0.002)

    def is_found(tenant, response_id):
        try:
            return asyncio.run(another.get(tenant, response_id, "id")).response == {
                "id": response_id
            }
        except NotFoundError:
            return False

    assert [is_found("ann", each) for each in ids] == [False, False, True, True, True]
    assert not any(is_found(tenant, ids[-1]) for tenant in ("bob", ""))
    one.lifetime_s = another.lifetime_s = 0.001
    assert not is_found("ann", ids[-1])
    monkeypatch.setattr(store, "_SWEEP_S", 0)
    with pytest.raises(TimeoutError):
        asyncio.run(asyncio.wait_for(one.keep_sweeping(), 0.5))
    assert not memory
