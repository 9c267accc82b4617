"""Puts tools, earlier calls and their results into the form that a chat template can render."""

import hashlib
import json
from collections.abc import Callable
from itertools import groupby
from typing import Any

from lockstep.engine.chat.tools.formats import (
    HERMES,
    TOOL_CALL_FORMATS,
    TOOL_CALL_PARSERS,
    ToolCallFormat,
)

Json = dict[str, Any]
Render = Callable[[list[Json], list[Json] | None], str]  # of messages and tools. Empty if refused

_INSTRUCTIONS = """You can call these tools:
<tools>
{tools}
</tools>
To call one, reply in this form. If none is needed, just answer.
{example}"""
_EXAMPLE = {"name": "the tool's name", "arguments": {"an argument": "its value"}}

_SAMPLE = "a sample text"
_SAMPLE_TOOL = {
    "type": "function",
    "function": {
        "name": "sample",
        "description": _SAMPLE,
        "parameters": {"type": "object", "properties": {}},
    },
}
_SAMPLE_CALL = {
    "id": "123456789",
    "type": "function",
    "function": {"name": "sample", "arguments": {"a": 1}},
}
_QUESTION = {"role": "user", "content": "a"}
SAMPLE_TURNS: list[Json] = [
    _QUESTION,
    {"role": "assistant", "content": "", "tool_calls": [_SAMPLE_CALL]},
    {"role": "tool", "content": "a", "tool_call_id": _SAMPLE_CALL["id"]},
]


class ToolPrompting:
    """How one template is told of tools. It learns the tool-call format from a sample call.

    If a template leaves tools out, they are described in a message. If it leaves calls out, or has
    an unknown format, calls and results are plain messages, in Hermes's format. A checkpoint's
    `tool_use` template always lists the tools itself, if it can.
    """

    def __init__(self, render: Render, parser: str, is_for_tools: bool) -> None:
        sample = render(SAMPLE_TURNS, [_SAMPLE_TOOL])
        self._takes_json_text = not sample
        if self._takes_json_text:
            sample = render(list(map(_with_json_text, SAMPLE_TURNS)), [_SAMPLE_TOOL])
            self._takes_json_text = bool(sample)
        candidates = TOOL_CALL_PARSERS.get(parser, TOOL_CALL_FORMATS)
        written = [each for each in candidates if _writes(sample, each)]
        is_named = parser in TOOL_CALL_PARSERS
        self.call_format = (written or (candidates if is_named else [HERMES]))[0]
        self.is_native = bool(written or (is_named and _SAMPLE in sample)) or (
            is_for_tools and render([_QUESTION], [_SAMPLE_TOOL]) != render([_QUESTION], None)
        )
        self._lists_tools = _SAMPLE in sample or not written
        system = {"role": "system", "content": _SAMPLE}
        self._takes_system = _SAMPLE in render([system, _QUESTION], None)

    def arrange(self, messages: list[Json], tools: list[Json]) -> tuple[list[Json], list[Json]]:
        """The messages and the tools to give the template."""
        if not self.is_native:
            return self._described(self.as_plain_turns(messages), tools), []
        if self.call_format.has_short_ids:
            messages = list(map(_with_short_ids, messages))
        if self.call_format.has_one_call_a_turn:
            messages = [turn for message in messages for turn in _call_by_call(message)]
        if not self.call_format.is_parallel:  # its template takes a result to be the last call's
            messages = _with_results_after_their_calls(messages)
        if self._takes_json_text:
            messages = list(map(_with_json_text, messages))
        return (messages, tools) if self._lists_tools else (self._described(messages, tools), [])

    def as_plain_turns(self, messages: list[Json]) -> list[Json]:
        """Calls as the assistant's text, and their results as the user's."""
        turns: list[Json] = []
        for are_results, run in groupby(messages, lambda message: message["role"] == "tool"):
            if are_results:
                results = (f"<tool_response>\n{each['content']}\n</tool_response>" for each in run)
                turns.append({"role": "user", "content": "\n".join(results)})
            else:
                turns += (_with_calls_as_text(message, self.call_format) for message in run)
        return turns

    def _described(self, messages: list[Json], tools: list[Json]) -> list[Json]:
        if not tools:
            return messages
        lines = (json.dumps(tool, ensure_ascii=False) for tool in tools)
        instructions = _INSTRUCTIONS.format(
            tools="\n".join(lines), example=self.call_format.write([_EXAMPLE])
        )
        first, *rest = messages
        if first["role"] == "system":
            return [first | {"content": f"{first['content']}\n\n{instructions}"}, *rest]
        if self._takes_system:
            return [{"role": "system", "content": instructions}, *messages]
        return [first | {"content": f"{instructions}\n\n{first['content']}"}, *rest]


def completed(tool: Json) -> Json:
    """A tool with the fields that OpenAI lets a caller leave out, and some templates need."""
    function = {"description": "", "parameters": {}} | tool["function"]
    parameters = {"type": "object", "properties": {}} | function["parameters"]
    return tool | {"function": {"name": function["name"]} | function | {"parameters": parameters}}


def _writes(sample: str, call_format: ToolCallFormat) -> bool:
    heads = filter(None, [call_format.opening + call_format.head, call_format.other_head])
    arguments = call_format.write_arguments({"a": 1})
    return any(head.replace("NAME", "sample") + arguments in sample for head in heads)


def _with_json_text(message: Json) -> Json:
    def as_text(function: Json) -> Json:
        return function | {"arguments": json.dumps(function["arguments"], ensure_ascii=False)}

    calls = [it | {"function": as_text(it["function"])} for it in message.get("tool_calls", ())]
    return message | {"tool_calls": calls} if calls else message


def _with_calls_as_text(message: Json, call_format: ToolCallFormat) -> Json:
    if not message.get("tool_calls"):
        return message
    calls = call_format.write([call["function"] for call in message["tool_calls"]])
    return {"role": message["role"], "content": f"{message['content']}\n{calls}".lstrip()}


def _with_short_ids(message: Json) -> Json:
    def short(call_id: str) -> str:
        return hashlib.sha256(call_id.encode()).hexdigest()[:9]

    if "tool_call_id" in message:
        return message | {"tool_call_id": short(message["tool_call_id"])}
    if calls := message.get("tool_calls"):
        return message | {"tool_calls": [call | {"id": short(call["id"])} for call in calls]}
    return message


def _call_by_call(message: Json) -> list[Json]:
    """One message for each call. The text goes with the first."""
    if not message.get("tool_calls"):
        return [message]
    first, *rest = (message | {"tool_calls": [call]} for call in message["tool_calls"])
    return [first, *(each | {"content": ""} for each in rest)]


def _with_results_after_their_calls(messages: list[Json]) -> list[Json]:
    runs: list[list[Json]] = []
    run_of: dict[str, list[Json]] = {}  # by the id of the call that begins it
    for message in messages:
        if run := run_of.get(message.get("tool_call_id", "")):
            run.append(message)
            continue
        runs.append([message])
        run_of |= {call["id"]: runs[-1] for call in message.get("tool_calls", ()) if call["id"]}
    return [message for run in runs for message in run]
