"""Turns a pipeline's prompts into token ids, by way of the chat layer."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from lockstep.configs import ChatTemplateConfig
from lockstep.engine.chat.built_in import format_names
from lockstep.engine.chat.format import ChatFormat
from lockstep.engine.chat.messages import ChatMessage
from lockstep.engine.chat.prompt import prepare_chat
from lockstep.engine.chat.request import ChatRequest
from lockstep.engine.checkpoint.metadata import Checkpoint
from lockstep.engine.errors import RequestError, StartupError, first_problem
from lockstep.engine.request import SamplingParams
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

Prompt = str | list[dict[str, Any]]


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
        if config.capability not in (None, "chat", "completion"):
            raise StartupError(f"capability={config.capability!r} is not supported")
        self._system = config.meta_instruction
        self._chat = _chat_format(
            checkpoint, "base" if config.capability == "completion" else config.model_name
        )

    def process(
        self, prompt: Prompt, params: SamplingParams, do_preprocess: bool
    ) -> tuple[list[int], SamplingParams]:
        """A prompt's ids and settings. As in LMDeploy, a string is a user's message by default."""
        try:
            json.dumps(prompt, ensure_ascii=False).encode()
        except (TypeError, UnicodeError) as error:
            raise RequestError(f"it is not valid text: {error}") from error
        if isinstance(prompt, str) and not (do_preprocess and self._chat):
            return self._tokenizer.encode(prompt), params
        messages = _messages_in(prompt)
        if not (do_preprocess and self._chat):
            raise RequestError("messages need a chat template, and do_preprocess=True")
        if self._system and messages[0].for_template()["role"] != "system":
            messages = [ChatMessage(role="system", content=self._system), *messages]
        request = ChatRequest(messages=messages)
        prepared = prepare_chat(request, self._chat, compile_grammar=self._grammars.compile)
        return prepared.token_ids, prepared.constrain(params)


def is_single(prompts: Any) -> bool:
    return isinstance(prompts, str) or (
        isinstance(prompts, list) and bool(prompts) and isinstance(prompts[0], dict)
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
