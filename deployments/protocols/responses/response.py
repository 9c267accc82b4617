"""A reply as OpenAI's response, whole or as events."""

import time
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterable, Iterator
from contextlib import aclosing, suppress
from itertools import count

from pydantic_core import from_json
from starlette.responses import Response

from lockstep.deployments.frontend.errors import Failure
from lockstep.deployments.frontend.served_model import ServedModel
from lockstep.deployments.frontend.turn import Block, BlockEvent, Turn
from lockstep.deployments.http.bodies import EventStream, json_response, named_events
from lockstep.deployments.http.notices import unenforced_header
from lockstep.deployments.protocols.body import Json
from lockstep.deployments.protocols.responses.items import CUSTOM_ARGUMENT
from lockstep.deployments.protocols.responses.schema import ResponsesBody
from lockstep.deployments.protocols.responses.store import fresh_response_id

# By an item's type: its id's prefix, the events that carry its text, and their key for it whole.
_ITEMS = {
    "reasoning": ("rs", "reasoning_text", "text"),
    "message": ("msg", "output_text", "text"),
    "function_call": ("fc", "function_call_arguments", "arguments"),
    "custom_tool_call": ("ctc", "custom_tool_call_input", "input"),
}
_REPEATED = {
    *("instructions", "previous_response_id", "max_output_tokens", "metadata", "truncation"),
    *("tool_choice", "parallel_tool_calls", "reasoning", "text"),
}


def response_id_of(item_id: str) -> str:
    """The response that an output item is part of."""
    return "resp_" + item_id.partition("_")[2].partition("_")[0]


class ModelResponse:
    """The answer to one call."""

    def __init__(
        self,
        model: ServedModel,
        body: ResponsesBody,
        turn: Turn,
        keep: Callable[[Json], Awaitable[None]] | None,
    ) -> None:
        """`keep` stores the response, before its caller can know that it has ended."""
        self._body, self._turn, self._keep = body, turn, keep
        self._id, self._numbers = fresh_response_id(), count()
        params = turn.reply.request.params
        self._begun = {
            "id": self._id,
            "object": "response",
            "created_at": int(time.time()),
            "model": model.name,
            "status": "in_progress",
            "output": [],
            **dict.fromkeys(["usage", "error", "incomplete_details"]),
            **body.model_dump(include=_REPEATED, by_alias=True, exclude_none=True),
            **params.model_dump(include={"temperature", "top_p", "seed"}),
            "tools": [tool.model_dump(exclude_unset=True) for tool in body.tools],
            "store": keep is not None,
        }

    async def respond(self) -> Response:
        grammars = (name for name, each in self._body.offered.items() if each.tool.has_grammar)
        unenforced = [*self._turn.unenforced, *(f"{name}#/format" for name in grammars)]
        if self._body.stream:
            return EventStream(self._stream(), unenforced_header(unenforced))
        await self._turn.finish()
        return await json_response(await self._ended(), unenforced_header(unenforced))

    async def _stream(self) -> AsyncGenerator[bytes]:
        unsent = [{"type": kind, "response": self._begun} for kind in ("created", "in_progress")]
        try:
            async with aclosing(self._turn.stream()) as stream:
                async for changes in stream:
                    unsent += (event for change in changes for event in self._events(change))
                    async for write in named_events(self._numbered(unsent)):
                        yield write
                    unsent = []
            response = await self._ended()
        except Exception as error:
            failure = Failure.of(error)
            code = "invalid_prompt" if failure.status == 400 else "server_error"
            problem = {"code": code, "message": failure.message}
            response = self._begun | {"status": "failed", "error": problem}
        unsent.append({"type": response["status"], "response": response})
        async for write in named_events(self._numbered(unsent)):
            yield write

    def _numbered(self, events: Iterable[Json]) -> Iterator[Json]:
        for event, number in zip(events, self._numbers, strict=False):
            yield event | {"type": f"response.{event['type']}", "sequence_number": number}

    async def _ended(self) -> Json:
        reply, is_cut = self._turn.reply, self._turn.finish_reason in ("length", "abort")
        prompt, output = len(reply.request.prompt), len(reply.generated)
        response = self._begun | {
            "status": "incomplete" if is_cut else "completed",
            "incomplete_details": {"reason": "max_output_tokens"} if is_cut else None,
            "weight_version": self._turn.request_context.weight_version,
            "output": [self._item(block, is_done=True) for block in self._turn.blocks],
            "usage": {
                "input_tokens": prompt,
                "output_tokens": output,
                "total_tokens": prompt + output,
                "input_tokens_details": {
                    "cached_tokens": reply.cached_tokens,
                    "cache_write_tokens": 0,
                },
                "output_tokens_details": {"reasoning_tokens": self._turn.parser.reasoning_tokens},
            },
        }
        if self._keep:
            await self._keep(response)
        return response

    def _events(self, change: BlockEvent) -> Iterator[Json]:
        block, kind = change.block, self._type(change.block)
        _, family, key = _ITEMS[kind]
        at: Json = {"output_index": block.index}
        within = at | {"item_id": self._item_id(block)}
        has_part = block.kind != "call"
        within |= {"content_index": 0} if has_part else {}
        of_text: Json = within | ({"logprobs": []} if kind == "message" else {})
        if change.kind == "start":
            yield at | {"type": "output_item.added", "item": self._item(block, is_done=False)}
            if has_part:
                yield within | {"type": "content_part.added", "part": _part(kind, "")}
        elif change.kind == "stop":
            text = self._text(block)
            if kind == "custom_tool_call":  # its text was inside JSON, and so has been held
                yield of_text | {"type": f"{family}.delta", "delta": text}
            named = {} if has_part else {"name": self._body.offered[block.name].tool.name}
            yield of_text | named | {"type": f"{family}.done", key: text}
            if has_part:
                yield within | {"type": "content_part.done", "part": _part(kind, text)}
            yield at | {"type": "output_item.done", "item": self._item(block, is_done=True)}
        elif kind != "custom_tool_call":
            yield of_text | {"type": f"{family}.delta", "delta": change.text}

    def _item(self, block: Block, is_done: bool) -> Json:
        kind, text = self._type(block), self._text(block) if is_done else ""
        is_cut = self._turn.finish_reason in ("length", "abort") and block is self._turn.blocks[-1]
        status = "in_progress" if not is_done else "incomplete" if is_cut else "completed"
        item = {"type": kind, "id": self._item_id(block), "status": status}
        if block.kind != "call":
            own: Json = {"role": "assistant"} if kind == "message" else {"summary": []}
            return item | own | {"content": [_part(kind, text)] * is_done}
        namespace, tool = self._body.offered[block.name]
        item |= {"namespace": namespace} if namespace else {}
        return item | {"call_id": f"call_{block.id}", "name": tool.name, _ITEMS[kind][2]: text}

    def _type(self, block: Block) -> str:
        if block.kind != "call":
            return "message" if block.kind == "text" else "reasoning"
        is_custom = self._body.offered[block.name].tool.type == "custom"
        return "custom_tool_call" if is_custom else "function_call"

    def _text(self, block: Block) -> str:
        if self._type(block) == "custom_tool_call":
            with suppress(ValueError):
                arguments = from_json(block.text, allow_partial="trailing-strings")
                return str(arguments.get(CUSTOM_ARGUMENT, ""))
        return block.text

    def _item_id(self, block: Block) -> str:
        prefix = _ITEMS[self._type(block)][0]
        return f"{prefix}_{self._id.removeprefix('resp_')}_{block.index}"


def _part(kind: str, text: str) -> Json:
    return {"type": _ITEMS[kind][1], "text": text} | (
        {"annotations": []} if kind == "message" else {}
    )
