"""Renders a conversation to token ids, so that only the template can write a control token.

Before rendering, any spelling of a control token in the caller's text is broken with a secret
mark. The spellings that remain are the template's own. Those are renamed to secret aliases, the
marks are undone, and a tokenizer that knows control tokens only by their aliases encodes the lot.
Text that quotes no control token gets exactly the ids that transformers gives it.
"""

import re
import secrets
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import jinja2
import tokenizers
from transformers.utils.chat_template_utils import render_jinja_template

from lockstep.engine.errors import RequestError, StartupError
from lockstep.engine.text.tokenizer import Tokenizer

Message = dict[str, Any]

_REASONING_TAGS = ("<think>", "</think>")  # part of a reply's text, which templates take apart
_RENDERER_ARGUMENTS = {"conversations", "messages", "chat_template", "return_assistant_tokens_mask"}


class ChatFormat:
    def __init__(self, tokenizer: Tokenizer, source: str) -> None:
        self._tokenizer = tokenizer
        self._source = source
        self._secret = secrets.token_hex(16)
        self._mark = re.compile(rf"{self._secret}m([0-9a-f]{{6}})")

        self._controls = tokenizer.control_tokens | self._markers()
        spellings = sorted(self._controls, key=len, reverse=True)
        whole = "|".join(map(re.escape, spellings)) or "(?!)"
        self._spelling = re.compile(whole)
        self._start_of_spelling = re.compile(f"(?={whole})")
        self._beginnings = {text[:end] for text in spellings for end in range(1, len(text))}
        self._longest = max(map(len, spellings), default=0)

    @classmethod
    def load(cls, folder: Path, tokenizer: Tokenizer, override: Path | None) -> "ChatFormat | None":
        """None if the checkpoint has no template, as base models often do not."""
        path = override or folder / "chat_template.jinja"
        try:
            if override or path.exists():
                if not (source := path.read_text("utf-8-sig")).strip():
                    raise StartupError(f"the chat template in {path} is empty")
            else:
                path = folder / "tokenizer_config.json"
                source = tokenizer.chat_template or ""
            render_jinja_template([], chat_template=source)  # no conversations: only compiles it
            return cls(tokenizer, source) if source else None
        except (OSError, UnicodeError, jinja2.TemplateSyntaxError) as error:
            raise StartupError(f"the chat template in {path} cannot be used: {error}") from error

    def encode(
        self,
        messages: list[Message],
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        add_special_tokens: bool = False,
        variables: dict[str, Any] | None = None,
    ) -> list[int]:
        text = self._render(
            self._marked(messages),
            self._marked(variables or {}),
            add_generation_prompt=add_generation_prompt,
            continue_final_message=continue_final_message,
        )
        if not self._mark.search(text):
            return self._tokenizer.encode(text, add_special_tokens)

        text = self._spelling.sub(lambda match: self._alias(match[0]), text)
        text = self._mark.sub(lambda match: chr(int(match[1], 16)), text)
        backend, control_id_of = self._aliased_backend
        (encoding,) = backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)
        return [control_id_of.get(token, token) for token in encoding.ids]

    def _render(self, messages: list[Message], variables: dict[str, Any], **switches: Any) -> str:
        ours: dict[str, Any] = self._tokenizer.named_tokens | switches
        if taken := sorted(variables.keys() & (ours.keys() | _RENDERER_ARGUMENTS)):
            raise RequestError(
                f"chat_template_kwargs cannot set {taken[0]}", "chat_template_kwargs"
            )
        try:
            rendered: Any = render_jinja_template(
                [messages], chat_template=self._source, **ours, **variables
            )
        except (jinja2.TemplateError, TypeError, ValueError) as error:
            raise RequestError(
                f"the chat template refused the messages: {error}", "messages"
            ) from error
        return str(rendered[0][0])

    def _markers(self) -> dict[str, int]:
        """Added tokens that the template writes. They mark turns even if not flagged as special."""
        written = self._source
        with suppress(RequestError):  # a marker may be put together from pieces
            turns = [{"role": role, "content": "a"} for role in ("user", "assistant", "user")]
            written += self._render(turns, {}, add_generation_prompt=True)
        return {
            token.content: token_id
            for token_id, token in self._tokenizer.backend.get_added_tokens_decoder().items()
            if token.content.startswith(("<", "["))
            and token.content in written
            and token.content not in _REASONING_TAGS
        }

    def _marked(self, value: Any) -> Any:
        """A copy in which no string holds a control token, or ends with the start of one."""
        if isinstance(value, dict):
            return {self._marked(key): self._marked(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self._marked(item) for item in value]
        if not isinstance(value, str):
            return value
        end = len(value.rstrip())
        starts = {match.start() for match in self._start_of_spelling.finditer(value)}
        starts |= {
            at
            for at in range(max(0, end - self._longest), end)
            if value[at:end] in self._beginnings
        }
        pieces, copied = [], 0
        for start in sorted(starts):
            pieces += [value[copied:start], f"{self._secret}m{ord(value[start]):06x}"]
            copied = start + 1
        return "".join(pieces) + value[copied:]

    def _alias(self, spelling: str) -> str:
        return f"{self._secret}a{self._controls[spelling]}z"

    @cached_property
    def _aliased_backend(self) -> tuple[tokenizers.Tokenizer, dict[int | None, int]]:
        """A copy of the tokenizer, and the control id that each alias's id stands for."""
        backend = tokenizers.Tokenizer.from_str(self._tokenizer.backend.to_str())
        added = backend.get_added_tokens_decoder()
        control_id_of: dict[int | None, int] = {}
        for spelling, control_id in self._controls.items():
            token, alias = added[control_id], self._alias(spelling)
            habits = {
                "lstrip": token.lstrip,
                "rstrip": token.rstrip,
                "normalized": token.normalized,
            }
            backend.add_tokens([tokenizers.AddedToken(alias, **habits)])
            control_id_of[backend.token_to_id(alias)] = control_id
        backend.add_special_tokens(list(self._controls))
        backend.encode_special_tokens = True  # as the plain text that they are
        return backend, control_id_of
