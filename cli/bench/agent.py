"""The `agent` workload: chats that share a long system prompt and tools, and grow turn by turn.

Every turn but the last must call a tool, and the last must answer in a JSON schema. A chat goes on
from scripted calls and results, so that each server reads as much. What it writes is its own.
"""

import asyncio
import json
import random
import time
from typing import Any

import aiohttp

from lockstep.cli.bench.workloads import Timing, Workload
from lockstep.cli.client.endpoint import Endpoint
from lockstep.engine.errors import LockstepError

_TEXT = "read the file and then test each change before you report what has been done"
_VERBS = ("read", "write", "move", "delete", "search", "test")
_ARGUMENTS = {
    "type": "object",
    "properties": {
        "folder": {"enum": ["source", "tests", "documents"]},
        "file_name": {"type": "string", "maxLength": 24},
        "include_hidden_files": {"type": "boolean"},
    },
    "required": ["folder", "file_name", "include_hidden_files"],
    "additionalProperties": False,
}
_TOOLS = [
    {
        "type": "function",
        "function": {"name": f"{verb}_file", "description": verb, "parameters": _ARGUMENTS},
    }
    for verb in _VERBS
]
_ANSWER = {"type": "json_schema", "json_schema": {"name": "changed", "schema": _ARGUMENTS}}


def time_agents(endpoint: Endpoint, workload: Workload) -> list[Timing]:
    """A timing for each turn. The system prompt is fresh, and takes half of the nominal length."""
    system = {"role": "system", "content": _words(workload.prompt_tokens // 2)}

    async def all_clients() -> list[Timing]:
        async with endpoint.session() as session:
            chats = (_chat(endpoint, session, system, workload) for _ in range(workload.clients))
            return [turn for chat in await asyncio.gather(*chats) for turn in chat]

    return asyncio.run(all_clients())


async def _chat(
    endpoint: Endpoint, session: aiohttp.ClientSession, system: dict[str, str], workload: Workload
) -> list[Timing]:
    messages: list[dict[str, Any]] = [system, {"role": "user", "content": _words(24)}]
    timings = []
    for turn in range(1, workload.turns + 1):
        body = {"messages": messages, "tools": _TOOLS, "max_tokens": workload.output_tokens}
        tool = f"{_VERBS[turn % len(_VERBS)]}_file"
        if turn < workload.turns:
            body["tool_choice"] = {"type": "function", "function": {"name": tool}}
        else:
            body |= {"tool_choice": "none", "response_format": _ANSWER}
        timings.append(await _turn(endpoint, session, body))
        arguments = {"folder": "source", "file_name": f"{turn}.py", "include_hidden_files": False}
        function, call_id = {"name": tool, "arguments": json.dumps(arguments)}, f"call{turn:05}"
        call = {"id": call_id, "type": "function", "function": function}
        result = _words(workload.prompt_tokens // 64)
        messages += [
            {"role": "assistant", "content": "", "tool_calls": [call]},
            {"role": "tool", "tool_call_id": call_id, "content": result},
        ]
    return timings


async def _turn(endpoint: Endpoint, session: aiohttp.ClientSession, body: dict[str, Any]) -> Timing:
    body |= {"temperature": 0, "stream_options": {"include_usage": True}}
    arrivals, tokens, sent = [], 0, time.perf_counter()
    async for chunk in endpoint.stream(session, "/v1/chat/completions", body):
        if any(map(_has_output, chunk.get("choices") or ())):
            arrivals.append(time.perf_counter())
        tokens = (chunk.get("usage") or {}).get("completion_tokens", tokens)
    if not (arrivals and tokens):
        raise LockstepError(f"{endpoint.url} must honour stream_options.include_usage")
    return Timing.of_stream(sent, arrivals, tokens)


def _has_output(choice: dict[str, Any]) -> bool:
    """Some servers send the role before they have read the prompt."""
    said = (value for key, value in choice["delta"].items() if key != "role")
    return bool(choice.get("finish_reason") or any(said))


def _words(count: int) -> str:
    return " ".join(random.choices(_TEXT.split(), k=max(1, count)))
