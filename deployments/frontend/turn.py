"""One chat reply as blocks of reasoning, text and calls, for protocols that stream those."""

from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, Self

from lockstep.deployments.frontend.served_model import ServedModel
from lockstep.engine.chat.output import ChatDelta, ChatFinishReason
from lockstep.engine.chat.prompt import ChatPrompt
from lockstep.engine.chat.request import ChatRequest
from lockstep.engine.request import Request, fresh_id

BlockKind = Literal["reasoning", "text", "call"]


@dataclass
class Block:
    """A run of reasoning or of text, or one call, whose text is its arguments."""

    index: int
    kind: BlockKind
    name: str = ""  # of a call's tool
    id: str = field(default_factory=fresh_id)
    pieces: list[str] = field(default_factory=list)

    @property
    def text(self) -> str:
        return "".join(self.pieces)


class BlockEvent(NamedTuple):
    kind: Literal["start", "delta", "stop"]
    block: Block
    text: str = ""


class Turn:
    """A reply that is being generated. One block is open at a time."""

    def __init__(self, model: ServedModel, prompt: ChatPrompt, request: Request) -> None:
        self.blocks: list[Block] = []
        self.finish_reason: ChatFinishReason | None = None
        self.stop_reason: str | int | None = None
        self.request_context = model.request_context
        self.unenforced = prompt.unenforced
        self.parser = prompt.parser()
        self._generation = model.generate([request])
        (self.reply,) = self._generation.replies

    @classmethod
    async def start(
        cls,
        model: ServedModel,
        chat: ChatRequest,
        settings: dict[str, Any],
        cache_salt: str,
        cuts_to_context: bool = False,
    ) -> Self:
        """If it `cuts_to_context`, a `max_tokens` that would not fit is no error."""
        prompt = await model.prepare_chat(chat)
        room = model.limits.max_model_len - len(prompt.token_ids)
        if cuts_to_context and settings["max_tokens"] > room:
            settings = settings | {"max_tokens": None}
        params = prompt.constrain(model.params(settings))
        request = Request(prompt.token_ids, params, cache_salt=cache_salt, images=prompt.images)
        model.check(request, "messages")
        return cls(model, prompt, request)

    async def stream(self) -> AsyncGenerator[list[BlockEvent]]:
        async with aclosing(self._generation.stream()) as stream:
            async for deltas in stream:
                parsed = self.parser.add(deltas[0])
                self.finish_reason, self.stop_reason = parsed.finish_reason, deltas[0].stop_reason
                yield list(self._events(parsed))

    async def finish(self) -> None:
        async for _ in self.stream():
            pass

    def _events(self, parsed: ChatDelta) -> Iterator[BlockEvent]:
        # The rest of a call comes before any text after it, and text before the next call.
        rest = [call for call in parsed.tool_calls if call.name is None]
        pieces: list[tuple[BlockKind, str | None, str]] = [
            ("reasoning", None, parsed.reasoning),
            *(("call", None, call.arguments) for call in rest),
            ("text", None, parsed.content),
            *(("call", call.name, call.arguments) for call in parsed.tool_calls[len(rest) :]),
        ]
        for kind, name, text in pieces:
            if name or (text and not (self.blocks and self.blocks[-1].kind == kind)):
                yield from (BlockEvent("stop", last) for last in self.blocks[-1:])
                self.blocks.append(Block(len(self.blocks), kind, name or ""))
                yield BlockEvent("start", self.blocks[-1])
            if text:
                self.blocks[-1].pieces.append(text)
                yield BlockEvent("delta", self.blocks[-1], text)
        if parsed.finish_reason:
            yield from (BlockEvent("stop", last) for last in self.blocks[-1:])
