"""Tool calls through the real `openai` client. The real model's template knows nothing of tools."""

import json
from typing import Literal
from urllib.parse import unquote

import openai
import pydantic
import pytest


class Brew(pydantic.BaseModel):
    """Make tea."""

    kind: Literal["green", "black"]


NOW = {"type": "function", "function": {"name": "now"}}
BREW = openai.pydantic_function_tool(Brew)
ASK = [{"role": "user", "content": "Make me some tea."}]


def named(name):
    return {"type": "function", "function": {"name": name}}


def both_ways(server, messages=ASK, **fields):
    """The client's own accumulator must make of the stream what the whole reply says."""
    asked = {"model": server.model, "messages": messages, "seed": 1, "max_tokens": 80} | fields
    whole = server.client.chat.completions.create(**asked).choices[0]
    state = openai.lib.streaming.chat.ChatCompletionStreamState()
    for chunk in server.client.chat.completions.create(stream=True, **asked):
        state.handle_chunk(chunk)
    streamed = state.current_completion_snapshot.choices[0]

    def summary(choice):
        calls = choice.message.tool_calls or []
        assert len({call.id for call in calls}) == len(calls)
        functions = [(call.function.name, call.function.arguments) for call in calls]
        return choice.message.content or None, functions, choice.finish_reason

    assert summary(streamed) == summary(whole)
    return summary(whole)


def test_a_named_call_fits_its_schema(server):
    tools = [NOW, BREW]
    assert both_ways(server, tools=tools, tool_choice=named("now")) == (
        None,
        [("now", "{}")],
        "stop",
    )
    _, [(name, arguments)], _ = both_ways(server, tools=tools, tool_choice=named("Brew"))
    assert (name, type(Brew.model_validate_json(arguments))) == ("Brew", Brew)


def test_a_call_that_a_stop_string_cuts_is_not_reported_as_made(server):
    cut = both_ways(server, tools=[BREW], tool_choice="required", stop=["kind"])
    assert cut == (None, [("Brew", '{"')], "stop")


@pytest.mark.parametrize("cut", [{"max_tokens": 2}, {"max_tokens": 9}, {"stop": "Brew"}], ids=str)
def test_a_forced_call_that_is_cut_before_its_arguments_leaves_no_markup(server, cut):
    assert both_ways(server, tools=[BREW], tool_choice="required", **cut)[:2] == (None, [])


def test_required_calls_are_parallel_unless_the_caller_says_not(server):
    fields = {"tools": [NOW], "tool_choice": "required", "logit_bias": {2: -100}, "max_tokens": 56}
    _, calls, finish_reason = both_ways(server, **fields)
    assert (calls[:2], finish_reason) == ([("now", "{}")] * 2, "length")
    single = both_ways(server, parallel_tool_calls=False, **fields)
    assert single == (None, [("now", "{}")], "tool_calls")


@pytest.mark.parametrize("tool", [NOW, BREW], ids=["loose", "strict"])
def test_auto_allows_a_plain_reply(server, tool):
    greeting = [{"role": "user", "content": "Hello!"}]
    content, calls, _ = both_ways(server, greeting, tools=[tool], temperature=0, max_tokens=8)
    assert (bool(content), calls) == (True, [])


def test_auto_with_a_response_format_gives_either(server):
    fields = {"tools": [BREW], "parallel_tool_calls": False, "temperature": 0}
    fields["extra_body"] = {"structured_outputs": {"choice": ["No."]}}
    no, less_than = server.http.post("/v1/encode", json={"input": ["No", "<"]}).json()["input_ids"]
    assert both_ways(server, logit_bias={no[0]: 50}, **fields) == ("No.", [], "stop")
    called = both_ways(server, logit_bias={less_than[0]: 50}, **fields)
    assert (called[1][0][0], called[2]) == ("Brew", "tool_calls")


def test_a_call_and_its_result_go_back_to_the_model(server):
    def prompt(messages, **fields):
        choice = server.chat(messages, max_tokens=1, return_token_ids=True, **fields).choices[0]
        return server.http.post("/detokenize", json={"tokens": choice.prompt_token_ids}).json()[
            "prompt"
        ]

    reply = server.client.chat.completions.parse(
        model=server.model, messages=ASK, tools=[BREW], tool_choice=named("Brew")
    )
    message = reply.choices[0].message
    (call,) = message.tool_calls
    history = [
        *ASK,
        message.model_dump(),
        {"role": "tool", "tool_call_id": call.id, "content": "Hot."},
    ]
    text = prompt(history, tools=[BREW])
    assert json.dumps({"name": "Brew", "arguments": json.loads(call.function.arguments)}) in text
    assert "<tool_response>\nHot.\n</tool_response>" in text
    assert "Make tea." in text
    assert "Make tea." not in prompt(history, tools=[BREW], tool_choice="none")
    counted = server.http.post("/tokenize", json={"messages": history, "tools": [BREW]}).json()
    assert counted["count"] == server.chat(history, tools=[BREW], max_tokens=1).usage.prompt_tokens


def test_a_forced_call_names_the_tool_and_the_keyword_that_it_cannot_enforce(server):
    def ask(**options):
        tags = {"properties": {"tags": {"type": "array", "uniqueItems": True}}}
        tools = [NOW, {"function": {"name": "标记", "parameters": tags} | options}, BREW]
        fields = {"tools": tools, "tool_choice": "required", "max_tokens": 1, "stream": True}
        return server.http.post("/v1/chat/completions", json={"messages": ASK} | fields)

    path = "标记#/properties/tags/uniqueItems"
    assert unquote(ask().headers["x-lockstep-unenforced"]) == path
    refused = ask(strict=True)
    assert (refused.status_code, refused.json()["error"]["param"]) == (400, "tools")
    assert refused.json()["error"]["message"].startswith(f"tools: at {path}: ")


def taking(parameters):
    return [{"type": "function", "function": {"name": "f", "parameters": parameters}}]


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"tools": [{"type": "function"}]}, "tools[0].function"),
        ({"tools": [{"type": "web_search"}]}, "tools[0].type"),
        ({"tools": [named('a"b')]}, "tools[0].function.name"),
        ({"tools": [NOW, NOW]}, "tools"),
        ({"tools": taking({"type": "array"})}, "tools[0].function.parameters"),
        ({"tools": taking({"$ref": "#/absent"}), "tool_choice": "required"}, "tools"),
        ({"tools": [NOW], "tool_choice": named("other")}, "tool_choice"),
        ({"tools": [NOW], "tool_choice": "any"}, "tool_choice"),
        ({"tools": [NOW], "tool_choice": {"type": "function", "name": "now"}}, "tool_choice"),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"functions": [{"name": "now"}]}, "functions"),
        ({"messages": [{"role": "user", "tool_calls": [NOW]}]}, "messages[0]"),
    ],
    ids=str,
)
def test_a_bad_tool_is_named(server, fields, param):
    response = server.http.post("/v1/chat/completions", json={"messages": ASK} | fields)
    assert (response.status_code, response.json()["error"]["param"]) == (400, param)
