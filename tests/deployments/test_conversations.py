"""Messages as clients and frameworks replay them."""

import pytest
from openai.types.chat import ChatCompletionMessage
from pydantic import ValidationError

from lockstep.deployments.protocols.openai.conversation import Conversation

EMPTY = {"role": "assistant", "content": ""}
RESULT = {"role": "tool", "content": ""}


def read(message):
    return Conversation(messages=[message]).messages[0].for_template()


def call(name="brew", arguments=None, id=""):
    function = {"name": name, "arguments": arguments or {}}
    return EMPTY | {"tool_calls": [{"id": id, "type": "function", "function": function}]}


def sent_call(function, **labels):
    return {"role": "assistant", "tool_calls": [{"function": function} | labels]}


@pytest.mark.parametrize(
    ("sent", "expected"),
    [
        (ChatCompletionMessage(role="assistant").model_dump(), EMPTY),
        ({"role": "assistant", "annotations": []}, EMPTY),
        ({"role": "assistant", "content": None, "tool_calls": []}, EMPTY),
        ({"role": "assistant", "reasoning_content": "Hm"}, EMPTY | {"reasoning_content": "Hm"}),
        ({"role": "assistant", "reasoning": "Hm"}, EMPTY | {"reasoning_content": "Hm"}),
        ({"role": "assistant", "content": None, "refusal": "No"}, EMPTY | {"content": "No"}),
        (EMPTY | {"content": [{"type": "refusal", "refusal": "No"}]}, EMPTY | {"content": "No"}),
        (EMPTY | {"content": [{"type": "thinking", "thinking": "Hm"}]}, EMPTY),
        (EMPTY | {"id": "m1", "annotations": [{}], "provider_specific_fields": {"a": 1}}, EMPTY),
        (
            {"role": "user", "content": ["A", {"type": "text", "text": "B", "id": "1"}]},
            {"role": "user", "content": "A\nB"},
        ),
        (
            {"role": "developer", "content": "A", "cache_control": {"type": "ephemeral"}},
            {"role": "system", "content": "A"},
        ),
        (sent_call({"name": "brew", "arguments": None}, id=None, type=None, index=0), call()),
        (sent_call({"name": "brew", "arguments": "null"}), call()),
        (sent_call({"name": None, "arguments": None}, id="c"), call(name="", id="c")),
        (sent_call({"name": "a b", "arguments": '{"cut'}), call("a b", '{"cut')),
        ({"role": "assistant", "function_call": {"name": "brew", "arguments": "{}"}}, call()),
        ({"role": "function", "name": "brew", "content": None}, RESULT | {"name": "brew"}),
        ({"role": "tool", "content": [], "status": "error"}, RESULT),
    ],
)
def test_a_replayed_message_is_taken(sent, expected):
    assert read(sent) == expected


@pytest.mark.parametrize(
    ("sent", "cause"),
    [
        ({"role": "user", "content": None}, "content"),
        ({"role": "assistant", "contnet": "Hi"}, "content"),
        ({"role": "assistant", "content": 0}, "content"),
        ({"role": "user", "content": "A", "images": ["a.png"]}, "in the content"),
        ({"role": "assistant", "content": "A", "prefix": True}, "continue_final_message"),
        ({"role": "user", "content": [{"type": "image_url", "text": "A"}]}, "needs an image_url"),
        (sent_call({"name": "brew"}) | {"role": "user"}, "only the assistant"),
        ({"role": ["user"], "content": "A"}, "role"),
    ],
)
def test_a_message_that_would_lose_its_meaning_is_refused(sent, cause):
    with pytest.raises(ValidationError, match=cause):
        read(sent)


def test_a_tool_s_label_does_not_reach_the_template():
    tool = {"type": "function", "function": {"name": "brew"}}
    body = Conversation(messages="Hi", tools=[tool | {"cache_control": {"type": "ephemeral"}}])
    assert body.chat_request().tools[0].for_template() == tool
