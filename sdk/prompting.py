"""Turns a pipeline's prompts into token ids."""

from pathlib import Path
from typing import Any

from lockstep.configs import ChatTemplateConfig
from lockstep.engine.checkpoint.metadata import Checkpoint
from lockstep.engine.errors import RequestError, StartupError
from lockstep.engine.text.chat import ChatFormat
from lockstep.engine.text.chat_formats import format_names, format_source

Prompt = str | list[dict[str, Any]]


class Prompting:
    def __init__(self, checkpoint: Checkpoint, config: ChatTemplateConfig) -> None:
        self._tokenizer = checkpoint.tokenizer
        self._system = config.meta_instruction
        self._chat = _chat_format(checkpoint, config.model_name)

    def stop_strings(self, do_preprocess: bool) -> list[str]:
        return self._chat.stop_strings if self._chat and do_preprocess else []

    def encode(self, prompt: Prompt, do_preprocess: bool) -> list[int]:
        """As in LMDeploy, a plain string is a user's message too, unless told otherwise."""
        if isinstance(prompt, str) and not (do_preprocess and self._chat):
            return self._tokenizer.encode(prompt)
        messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        if not (isinstance(messages, list) and messages and all(map(_is_message, messages))):
            raise RequestError(
                "a prompt must be a string, or a list of {'role': ..., 'content': text}"
            )
        if not (do_preprocess and self._chat):
            raise RequestError("messages need a chat template, and do_preprocess=True")
        if self._system and messages[0]["role"] != "system":
            messages = [{"role": "system", "content": self._system}, *messages]
        return self._chat.encode(messages)


def is_single(prompts: Any) -> bool:
    return isinstance(prompts, str) or (
        isinstance(prompts, list) and bool(prompts) and isinstance(prompts[0], dict)
    )


def _is_message(value: Any) -> bool:
    return isinstance(value, dict) and all(
        isinstance(value.get(key), str) for key in ("role", "content")
    )


def _chat_format(checkpoint: Checkpoint, name: str | None) -> ChatFormat | None:
    if name == "base":
        return None
    if name in format_names():
        return ChatFormat(checkpoint.tokenizer, format_source(name), name)
    if name and not Path(name).is_file():
        choices = ", ".join(["base", *format_names()])
        raise StartupError(
            f"model_name is {name!r}, which is neither a Jinja file nor one of {choices}"
        )
    return ChatFormat.load(
        checkpoint.tokenizer_file.parent, checkpoint.tokenizer, Path(name) if name else None
    )
