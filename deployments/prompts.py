"""Turns a caller's text or messages into token ids, without stalling other callers' streams."""

import asyncio
import json
from collections.abc import Callable
from functools import partial
from typing import Any

from lockstep.deployments.config import ModelConfig
from lockstep.engine.checkpoint.locate import locate
from lockstep.engine.checkpoint.metadata import Checkpoint
from lockstep.engine.errors import RequestError
from lockstep.engine.text.chat import ChatFormat, Message

_INLINE_CHARACTERS = 8192  # shorter texts take less time to tokenise than to hand to a thread


class Prompter:
    def __init__(self, config: ModelConfig) -> None:
        """Reads all that a gateway needs of a checkpoint, so it also serves to check one early."""
        folder = locate(config.model, config.revision, weights=False)
        checkpoint = Checkpoint.open(folder, config.tokenizer)
        self.checkpoint = checkpoint
        self.tokenizer = checkpoint.tokenizer
        self.defaults = checkpoint.sampling_defaults() if config.generation_config == "auto" else {}
        if config.override_generation_config:
            self.defaults |= config.override_generation_config.model_dump(exclude_none=True)
        self._chat = ChatFormat.load(
            checkpoint.tokenizer_file.parent, self.tokenizer, config.chat_template
        )

    @property
    def chat(self) -> ChatFormat:
        if self._chat is None:
            raise RequestError(
                "this model has no chat template: use /v1/completions, "
                "or start the server with --chat-template",
                "messages",
            )
        return self._chat

    async def from_text(
        self, text: str, add_special_tokens: bool | None, context: int, field: str
    ) -> list[int]:
        encode = partial(self.tokenizer.encode, text, add_special_tokens)
        return await self._encode(encode, len(text), context, field)

    async def from_messages(
        self, messages: list[Message], context: int, **options: Any
    ) -> list[int]:
        encode = partial(self.chat.encode, messages, **options)
        texts = [messages, options.get("variables"), options.get("tools")]
        return await self._encode(
            encode, len(json.dumps(texts, ensure_ascii=False)), context, "messages"
        )

    async def _encode(
        self, encode: Callable[[], list[int]], characters: int, context: int, field: str
    ) -> list[int]:
        if characters > context * self.tokenizer.longest_token_bytes:
            raise RequestError(
                f"the prompt has {characters} characters, too many for any tokenisation to fit: "
                f"this model's maximum context length is {context} tokens",
                field,
            )
        await asyncio.sleep(0)  # one call may hold a thousand prompts
        return encode() if characters <= _INLINE_CHARACTERS else await asyncio.to_thread(encode)
