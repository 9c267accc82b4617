"""`/v1/messages`, through the real `anthropic` client."""

import anthropic
import pytest

ASK = [{"role": "user", "content": "Make me some tea."}]
KIND = {
    "type": "object",
    "properties": {"kind": {"enum": ["green", "black"]}},
    "required": ["kind"],
}
BREW = {"name": "brew", "description": "Make tea.", "input_schema": KIND}


@pytest.fixture
def client(fast_server):
    return anthropic.Anthropic(
        base_url=fast_server.url, api_key="unused", max_retries=0, timeout=300
    )


def both_ways(client, messages=ASK, **fields):
    asked = {"model": "org/fast", "messages": messages, "max_tokens": 12, "extra_body": {"seed": 1}}
    whole = client.messages.create(**asked | fields)
    with client.messages.stream(**asked | fields) as stream:
        streamed = stream.get_final_message()

    def summary(message):
        kept = {"type", "text", "name", "input"}
        blocks = [block.model_dump(include=kept) for block in message.content]
        return blocks, message.stop_reason, message.stop_sequence, message.usage.output_tokens

    assert summary(streamed) == summary(whole)
    return whole


def test_a_message_is_the_chat_completion_of_the_same_conversation(client, fast_server):
    billing = {"type": "text", "text": "x-anthropic-billing-header: 123"}
    system = [
        billing,
        {"type": "text", "text": "Be brief.", "cache_control": {"type": "ephemeral"}},
    ]
    message = both_ways(client, system=system)
    chat = fast_server.chat(
        [{"role": "system", "content": "Be brief."}, *ASK], max_tokens=12, seed=1
    )
    assert (message.content[0].text, message.stop_reason) == (
        chat.choices[0].message.content,
        "max_tokens",
    )
    counted = client.messages.count_tokens(model="org/fast", messages=ASK, system=system)
    prompt = message.usage.input_tokens + message.usage.cache_read_input_tokens
    assert counted.input_tokens == prompt == chat.usage.prompt_tokens

    stop = message.content[0].text[-4:]
    stopped = both_ways(client, system=system, stop_sequences=[stop])
    assert (stopped.stop_reason, stopped.stop_sequence) == ("stop_sequence", stop)


def test_a_last_message_of_the_assistant_s_is_continued(client, fast_server):
    begun = [*ASK, {"role": "assistant", "content": "First,"}]
    chat = fast_server.chat(begun, continue_final_message=True, max_tokens=12, seed=1)
    assert both_ways(client, begun).content[0].text == chat.choices[0].message.content


def test_a_call_and_its_result_go_back_to_the_model(client, fast_server):
    message = both_ways(
        client, tools=[BREW], tool_choice={"type": "tool", "name": "brew"}, max_tokens=99
    )
    (call,) = message.content
    assert (message.stop_reason, call.input["kind"] in ("green", "black")) == ("tool_use", True)

    result = {"type": "tool_result", "tool_use_id": call.id, "content": "Hot."}
    history = [
        *ASK,
        {"role": "assistant", "content": message.content},
        {"role": "user", "content": [result]},
    ]
    function = {"name": "brew", "arguments": call.input}
    same = [
        *ASK,
        {"role": "assistant", "tool_calls": [{"id": call.id, "function": function}]},
        {"role": "tool", "tool_call_id": call.id, "content": "Hot."},
    ]
    tools = [{"function": {"name": "brew", "description": "Make tea.", "parameters": KIND}}]
    chat = fast_server.chat(same, tools=tools, max_tokens=12, seed=1)
    assert (
        both_ways(client, history, tools=[BREW]).content[0].text == chat.choices[0].message.content
    )


def test_a_reply_has_its_format_and_may_ask_for_more_than_the_context_holds(client):
    form = {"format": {"type": "json_schema", "schema": {"const": {"a": 1}}}}
    message = both_ways(client, output_config=form, max_tokens=20_000)
    assert (message.content[0].text, message.stop_reason) == ('{"a": 1}', "end_turn")


@pytest.mark.parametrize(
    ("fields", "status", "kind", "cause"),
    [
        ({"max_tokens": None}, 400, "invalid_request_error", "max_tokens: field required"),
        ({"model": "other"}, 404, "not_found_error", "no model 'other'"),
        ({"system": " tea" * 9000}, 400, "invalid_request_error", "prompt is too long"),
        ({"tool_choice": {"type": "any"}}, 400, "invalid_request_error", "tool_choice"),
        ({"stop_sequence": ["a"]}, 400, "invalid_request_error", "did you mean stop_sequences"),
        (
            {"messages": [{"role": "user", "content": [{"type": "image"}]}]},
            400,
            "invalid_request_error",
            "messages[0].content[0]",
        ),
    ],
    ids=lambda each: str(each)[:30],
)
def test_an_error_has_anthropic_s_shape(fast_server, fields, status, kind, cause):
    response = fast_server.http.post(
        "/v1/messages", json={"messages": ASK, "max_tokens": 1} | fields
    )
    answer = response.json()
    assert (response.status_code, answer["type"], answer["error"]["type"]) == (
        status,
        "error",
        kind,
    )
    assert cause in answer["error"]["message"]
