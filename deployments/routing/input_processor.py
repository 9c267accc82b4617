"""Turns a caller's text or messages into token ids, without stalling other callers' streams."""

import asyncio
from collections.abc import Callable, Iterator
from functools import partial
from itertools import accumulate, chain
from typing import Any, TypeVar

from pydantic import BaseModel

from lockstep.deployments.config import ModelConfig
from lockstep.deployments.pacing import offload
from lockstep.engine.chat.format import ChatFormat, ChatOptions, TextCheck
from lockstep.engine.chat.request import ChatRequest
from lockstep.engine.checkpoint.metadata import Checkpoint
from lockstep.engine.errors import ContextLengthError, RequestError
from lockstep.engine.multimodal.loading import ImageLoader
from lockstep.engine.pooling import PoolingProcessor

_Prompt = TypeVar("_Prompt")

_INLINE_CHARACTERS = 8192  # shorter texts take less time to tokenise than to hand to a thread
_PIECE_CHARACTERS = 2**16


class InputProcessor:
    """All that a gateway needs of a checkpoint: tokenizer, chat format and sampling defaults."""

    def __init__(self, config: ModelConfig) -> None:
        checkpoint = Checkpoint.of(config)
        self.checkpoint = checkpoint
        self.tokenizer = checkpoint.tokenizer
        self._longest_token_bytes = self.tokenizer.longest_token_bytes  # the first look is slow
        self.defaults = checkpoint.sampling_defaults() if config.generation_config == "auto" else {}
        if config.override_generation_config:
            self.defaults |= config.override_generation_config.model_dump(exclude_none=True)
        options = ChatOptions(
            config.reasoning_parser, config.tool_call_parser, config.default_chat_template_kwargs
        )
        self.chat = ChatFormat.load(
            checkpoint.folder, self.tokenizer, config.chat_template, options
        )
        spec = checkpoint.spec
        self.pooling = spec.pooling and PoolingProcessor(spec, self.tokenizer, self.chat)
        self.images = spec.vision and ImageLoader(spec.vision.processor, self.tokenizer)

    async def from_text(
        self,
        text: str,
        add_special_tokens: bool | None,
        context: int,
        field: str,
        must_fit: bool = False,
    ) -> list[int]:
        """A text's ids. If it `must_fit`, one far over the `context` is not read through."""

        def encode() -> list[int]:
            self._check_length(text, context, field, must_fit)
            return self.tokenizer.encode(text, add_special_tokens)

        await asyncio.sleep(0)  # one call may hold a thousand prompts
        return await offload(encode, len(text) > _INLINE_CHARACTERS)

    async def from_chat(
        self,
        process: Callable[[ChatRequest, ChatFormat, TextCheck], _Prompt],
        request: ChatRequest,
        context: int,
        must_fit: bool = False,
    ) -> _Prompt:
        """Runs `encode_chat` or `prepare_chat`: on a thread, unless the chat is short and plain."""
        if self.chat is None:
            raise RequestError(
                "this model has no chat template: use /v1/completions, "
                "or start the server with --chat-template, "
                "which takes a file or a built-in format's name",
                "messages",
            )
        check = partial(self._check_length, context=context, field="messages", must_fit=must_fit)
        sizes = accumulate(_sizes([request.chat_template_kwargs, *request.messages]))
        has_schemas = bool(request.listed_tools) or request.needs_grammar
        await asyncio.sleep(0)
        return await offload(
            partial(process, request, self.chat, check),
            has_schemas or bool(request.images) or any(size > _INLINE_CHARACTERS for size in sizes),
        )

    def _check_length(self, text: str, context: int, field: str, must_fit: bool) -> None:
        if len(text) > context * self._longest_token_bytes or (
            must_fit and self._is_far_over(text, context)
        ):
            raise ContextLengthError(
                f"the prompt has {len(text)} characters, too many for its tokens to fit: "
                f"this model's maximum context length is {context} tokens",
                field,
            )

    def _is_far_over(self, text: str, context: int) -> bool:
        """Whether, counted in pieces, it has 1.5 contexts of tokens. Cuts add far fewer."""
        if len(text) <= _PIECE_CHARACTERS + 4 * context:  # quick enough to count exactly
            return False
        starts = range(0, len(text), _PIECE_CHARACTERS)
        pieces = (text[start : start + _PIECE_CHARACTERS] for start in starts)
        counts = accumulate(len(self.tokenizer.encode(piece, False)) for piece in pieces)
        return any(count > 1.5 * context for count in counts)


def _sizes(value: Any) -> Iterator[int]:
    """For each part of a message or JSON value, about the characters that it renders to."""
    value = vars(value) if isinstance(value, BaseModel) else value
    yield len(value) + 4 if isinstance(value, str) else 8
    if isinstance(value, dict | list):
        for item in chain.from_iterable(value.items()) if isinstance(value, dict) else value:
            yield from _sizes(item)
