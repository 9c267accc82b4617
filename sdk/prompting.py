"""Turns a pipeline's prompts into token ids, by way of the chat layer."""

import json
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeGuard, get_args

from pydantic import TypeAdapter, ValidationError

from lockstep.configs import ChatTemplateConfig
from lockstep.engine.chat.built_in import format_names
from lockstep.engine.chat.format import ChatFormat
from lockstep.engine.chat.messages import ChatMessage
from lockstep.engine.chat.prompt import prepare_chat
from lockstep.engine.chat.reasoning import ReasoningEffort
from lockstep.engine.chat.request import ChatRequest, Tool
from lockstep.engine.checkpoint.metadata import Checkpoint
from lockstep.engine.errors import RequestError, StartupError, first_problem
from lockstep.engine.multimodal.loading import ImageLoader
from lockstep.engine.request import Request, SamplingParams
from lockstep.engine.text.grammars import Grammars

_LMDEPLOY_FORMAT_NAMES = {
    "internlm-chat-7b": "internlm",
    "internlm-chat-20b": "internlm",
    "internlm2": "chatml",
    "internlm2-chat-7b": "chatml",
    "internlm2-chat-20b": "chatml",
    "baichuan2": "baichuan",
    "chatglm": "chatglm2",
    "deepseek-coder": "deepseek",
    "llama-2": "llama2",
    "mixtral": "mistral",
    "yi": "chatml",
}

Prompt = str | list[dict[str, Any]] | list[int]


class _ScriptMessage(ChatMessage, extra="allow"):
    """A message that may have roles and fields which only its model's template knows."""


_MESSAGES = TypeAdapter(list[_ScriptMessage])


class InputProcessor:
    """A pipeline's tokenizer and chat format."""

    def __init__(
        self, checkpoint: Checkpoint, config: ChatTemplateConfig, grammars: Grammars
    ) -> None:
        self._tokenizer = checkpoint.tokenizer
        self._grammars = grammars
        vision = checkpoint.spec.vision
        self._images = vision and ImageLoader(vision.processor, checkpoint.tokenizer)
        if config.capability not in (None, "chat", "completion"):
            raise StartupError(f"capability={config.capability!r} is not supported")
        self._system = config.meta_instruction
        self.chat = _chat_format(
            checkpoint, "base" if config.capability == "completion" else config.model_name
        )

    def process(
        self, prompt: Prompt, params: SamplingParams, do_preprocess: bool, **for_template: Any
    ) -> Request:
        """A prompt's request. As in LMDeploy, a string is a user's message by default."""
        try:
            json.dumps(prompt, ensure_ascii=False).encode()
        except (TypeError, UnicodeError) as error:
            raise RequestError(f"it is not valid text: {error}") from error
        if is_token_ids(prompt) or (isinstance(prompt, str) and not (do_preprocess and self.chat)):
            if given := [name for name, value in for_template.items() if value is not None]:
                raise RequestError(f"{given[0]} needs a prompt that takes the chat template")
            tokens = self._tokenizer.encode(prompt) if isinstance(prompt, str) else prompt
            return Request(tokens, params)
        messages = _messages_in(prompt)
        if not (do_preprocess and self.chat):
            raise RequestError("messages need a chat template, and do_preprocess=True")
        if self._system and messages[0].for_template()["role"] != "system":
            messages = [ChatMessage(role="system", content=self._system), *messages]
        request = _chat_request(messages, **for_template)
        if self._images and request.image_urls:
            request = replace(request, images=self._images.load(request.image_urls))
        prepared = prepare_chat(request, self.chat, compile_grammar=self._grammars.compile)
        return Request(prepared.token_ids, prepared.constrain(params), images=prepared.images)


def is_token_ids(prompt: Any) -> TypeGuard[list[int]]:
    return isinstance(prompt, list) and bool(prompt) and all(type(each) is int for each in prompt)


def is_single(prompts: Any) -> bool:
    return isinstance(prompts, str) or (
        isinstance(prompts, list) and bool(prompts) and isinstance(prompts[0], dict | int)
    )


def _chat_request(
    messages: Sequence[ChatMessage],
    tools: list[dict[str, Any]] | None = None,
    enable_thinking: bool | None = None,
    reasoning_effort: ReasoningEffort | None = None,
    chat_template_kwargs: dict[str, Any] | None = None,
    **switches: Any,
) -> ChatRequest:
    try:
        functions = [Tool.model_validate(tool.get("function", tool)) for tool in tools or ()]
    except (ValidationError, AttributeError) as error:
        raise RequestError(f"tools must be a list of OpenAI's tools: {error}", "tools") from error
    if reasoning_effort not in (None, *get_args(ReasoningEffort)):
        raise RequestError(f"reasoning_effort must be one of {get_args(ReasoningEffort)}")
    thinking = {} if enable_thinking is None else {"enable_thinking": enable_thinking}
    return ChatRequest(
        messages=messages,
        tools=functions,
        reasoning_effort=reasoning_effort,
        chat_template_kwargs=thinking | (chat_template_kwargs or {}),
        **switches,
    )


def _messages_in(prompt: Prompt) -> Sequence[ChatMessage]:
    if isinstance(prompt, str):
        return [ChatMessage(role="user", content=prompt)]
    advice = "a prompt must be a string, or a list of {'role': ..., 'content': text}"
    if not (isinstance(prompt, list) and prompt):
        raise RequestError(advice)
    try:
        return _MESSAGES.validate_python(prompt)
    except ValidationError as error:
        raise RequestError("{}: {}: {}".format(advice, *first_problem(error))) from error


def _chat_format(checkpoint: Checkpoint, name: str | None) -> ChatFormat | None:
    if name == "base":
        return None
    if (name := _LMDEPLOY_FORMAT_NAMES.get(name or "", name)) in format_names():
        return ChatFormat.built_in(checkpoint.tokenizer, name)
    if name and not Path(name).is_file():
        choices = ", ".join(["base", *format_names()])
        raise StartupError(
            f"model_name is {name!r}, which is neither a Jinja file nor one of {choices}"
        )
    return ChatFormat.load(checkpoint.folder, checkpoint.tokenizer, Path(name) if name else None)
