"""Turns a caller's text or messages into token ids, without stalling other callers' streams."""

import asyncio
from collections.abc import Iterator
from functools import partial
from itertools import accumulate, chain
from typing import Any

from lockstep.deployments.config import ModelConfig
from lockstep.deployments.pacing import offload
from lockstep.engine.chat.format import ChatFormat
from lockstep.engine.chat.messages import Message
from lockstep.engine.checkpoint.metadata import Checkpoint
from lockstep.engine.errors import RequestError

_INLINE_CHARACTERS = 8192  # shorter texts take less time to tokenise than to hand to a thread
_PIECE_CHARACTERS = 2**16


class InputProcessor:
    def __init__(self, config: ModelConfig) -> None:
        """Reads all that a gateway needs of a checkpoint, so it also serves to check one early."""
        checkpoint = Checkpoint.fetch(
            config.model, config.revision, config.tokenizer, weights=False
        )
        self.checkpoint = checkpoint
        self.tokenizer = checkpoint.tokenizer
        self._longest_token_bytes = self.tokenizer.longest_token_bytes  # the first look is slow
        self.defaults = checkpoint.sampling_defaults() if config.generation_config == "auto" else {}
        if config.override_generation_config:
            self.defaults |= config.override_generation_config.model_dump(exclude_none=True)
        self._chat = ChatFormat.load(checkpoint.folder, self.tokenizer, config.chat_template)

    @property
    def chat(self) -> ChatFormat:
        if self._chat is None:
            raise RequestError(
                "this model has no chat template: use /v1/completions, "
                "or start the server with --chat-template, "
                "which takes a file or a built-in format's name",
                "messages",
            )
        return self._chat

    async def from_text(
        self,
        text: str,
        add_special_tokens: bool | None,
        context: int,
        field: str,
        must_fit: bool = False,
    ) -> list[int]:
        """If it `must_fit`, a text far over the `context` is refused without being read through."""

        def encode() -> list[int]:
            self._check_length(text, context, field, must_fit)
            return self.tokenizer.encode(text, add_special_tokens)

        await asyncio.sleep(0)  # one call may hold a thousand prompts
        return await offload(encode, len(text) > _INLINE_CHARACTERS)

    async def from_messages(
        self, messages: list[Message], context: int, must_fit: bool = False, **options: Any
    ) -> list[int]:
        check = partial(self._check_length, context=context, field="messages", must_fit=must_fit)
        sizes = accumulate(_sizes([messages, options]))
        await asyncio.sleep(0)
        return await offload(
            partial(self.chat.encode, messages, check=check, **options),
            any(size > _INLINE_CHARACTERS for size in sizes),
        )

    def _check_length(self, text: str, context: int, field: str, must_fit: bool) -> None:
        if len(text) > context * self._longest_token_bytes or (
            must_fit and self._is_far_over(text, context)
        ):
            raise RequestError(
                f"the prompt has {len(text)} characters, too many for its tokens to fit: "
                f"this model's maximum context length is {context} tokens",
                field,
            )

    def _is_far_over(self, text: str, context: int) -> bool:
        """Counts a piece at a time. A cut changes the count by far less than the margin here."""
        if len(text) <= _PIECE_CHARACTERS + 4 * context:  # quick enough to count exactly
            return False
        starts = range(0, len(text), _PIECE_CHARACTERS)
        pieces = (text[start : start + _PIECE_CHARACTERS] for start in starts)
        counts = accumulate(len(self.tokenizer.encode(piece, False)) for piece in pieces)
        return any(count > 1.5 * context for count in counts)


def _sizes(value: Any) -> Iterator[int]:
    """Of each part of a JSON value, about the characters that a template would make of it."""
    yield len(value) + 4 if isinstance(value, str) else 8
    if isinstance(value, dict | list):
        for item in chain.from_iterable(value.items()) if isinstance(value, dict) else value:
            yield from _sizes(item)
