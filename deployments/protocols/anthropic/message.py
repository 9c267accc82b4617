"""A reply as Anthropic's message, whole or as events."""

from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress
from typing import Any

from pydantic_core import from_json
from starlette.responses import Response

from lockstep.deployments.frontend.errors import Failure
from lockstep.deployments.frontend.served_model import ServedModel
from lockstep.deployments.frontend.turn import Block, BlockEvent, Turn
from lockstep.deployments.http.bodies import EventStream, json_response, named_events
from lockstep.deployments.http.notices import unenforced_header
from lockstep.deployments.protocols.anthropic.schema import MessagesBody
from lockstep.deployments.protocols.body import Json

_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}


class Message:
    """The answer to one call."""

    def __init__(self, model: ServedModel, body: MessagesBody, turn: Turn) -> None:
        self._body, self._turn = body, turn
        self._hides_thinking = bool(body.thinking and body.thinking.display == "omitted")
        self._envelope = {
            "id": f"msg_{model.request_context.id}",
            "type": "message",
            "role": "assistant",
            "model": model.name,
            "seed": turn.reply.request.params.seed,
        }

    async def respond(self) -> Response:
        headers = unenforced_header(self._turn.unenforced)
        if self._body.stream:
            return EventStream(self._stream(), headers)
        await self._turn.finish()
        content = [self._block(block, block.text) for block in self._turn.blocks]
        whole = {"content": content, **self._ending(), "usage": self._usage()}
        return await json_response(self._envelope | whole | self._version(), headers)

    async def _stream(self) -> AsyncGenerator[bytes]:
        has_started = False
        try:
            async with aclosing(self._turn.stream()) as stream:
                async for changes in stream:
                    events = [] if has_started else [self._start()]  # now the cache's hit is known
                    events += (event for change in changes for event in self._events(change))
                    has_started = True
                    async for write in named_events(events):
                        yield write
            ending = {"type": "message_delta", "delta": self._ending(), "usage": self._usage()}
            closing: list[Json] = [ending | self._version(), {"type": "message_stop"}]
        except Exception as error:
            closing = [Failure.of(error).for_anthropic()]
        async for write in named_events(closing):
            yield write

    def _start(self) -> Json:
        empty: Json = {"content": [], "stop_reason": None, "stop_sequence": None}
        message = self._envelope | empty | {"usage": self._usage()}
        return {"type": "message_start", "message": message}

    def _events(self, change: BlockEvent) -> list[Json]:
        block = change.block
        event = {"type": f"content_block_{change.kind}", "index": block.index}
        if change.kind == "start":
            return [event | {"content_block": self._block(block, "")}]
        if change.kind == "delta":
            kind, key = _DELTAS[block.kind]
            is_hidden = block.kind == "reasoning" and self._hides_thinking
            return [] if is_hidden else [event | {"delta": {"type": kind, key: change.text}}]
        signature = {"type": "signature_delta", "signature": block.id}
        signing = event | {"type": "content_block_delta", "delta": signature}
        return [signing, event] if block.kind == "reasoning" else [event]

    def _block(self, block: Block, text: str) -> Json:
        if block.kind == "text":
            return {"type": "text", "text": text}
        if block.kind == "reasoning":
            shown = "" if self._hides_thinking else text
            return {"type": "thinking", "thinking": shown, "signature": block.id if text else ""}
        return {
            "type": "tool_use",
            "id": f"toolu_{block.id}",
            "name": block.name,
            "input": _arguments(text),
        }

    def _ending(self) -> Json:
        turn, sequence = self._turn, None
        reason = "tool_use" if turn.finish_reason == "tool_calls" else "end_turn"
        if turn.finish_reason == "length":
            is_full = turn.reply.request.params.max_tokens is None
            reason = "model_context_window_exceeded" if is_full else "max_tokens"
        elif turn.finish_reason == "abort":
            reason = "pause_turn"
        elif turn.stop_reason in self._body.stop_sequences:
            reason, sequence = "stop_sequence", turn.stop_reason
        return {"stop_reason": reason, "stop_sequence": sequence}

    def _version(self) -> Json:
        return {"weight_version": self._turn.request_context.weight_version}

    def _usage(self) -> Json:
        reply = self._turn.reply
        return {
            "input_tokens": len(reply.request.prompt) - reply.cached_tokens,
            "cache_read_input_tokens": reply.cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": len(reply.generated),
        }


def _arguments(text: str) -> Any:
    """As many as are whole, of a call that may have been cut short."""
    with suppress(ValueError):
        return from_json(text, allow_partial=True, allow_inf_nan=False)
    return {}
