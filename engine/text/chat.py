"""Renders a conversation to token ids, so that only the template can write a control token.

Before rendering, any spelling of a control token in the caller's text is broken with a secret
mark. The spellings that remain are the template's own, and become ids. The marks are then undone,
and what lies between those ids is encoded as plain text. Text that quotes no control token gets
exactly the ids that transformers gives it.
"""

import re
import secrets
from contextlib import suppress
from pathlib import Path
from typing import Any

import jinja2
from transformers.utils.chat_template_utils import render_jinja_template

from lockstep.engine.errors import RequestError, StartupError
from lockstep.engine.text.chat_formats import STOP_STRINGS, TAKE_PREFIX, format_name, format_source
from lockstep.engine.text.tokenizer import Tokenizer
from lockstep.engine.text.tools.prompting import ToolPrompting
from lockstep.engine.text.vocabularies.vocabulary import Part, any_of

Message = dict[str, Any]

_REASONING_TAGS = ("<think>", "</think>")  # part of a reply's text, which templates take apart
_RENDERER_ARGUMENTS = {"conversations", "messages", "chat_template", "return_assistant_tokens_mask"}


class ChatFormat:
    def __init__(self, tokenizer: Tokenizer, source: str, built_in: str | None = None) -> None:
        self.name = built_in or "the checkpoint's template"
        self.stop_strings = STOP_STRINGS.get(self.name, [])
        self._tokenizer = tokenizer
        self._source = source
        self._secret = secrets.token_hex(16)
        self._mark = re.compile(rf"{self._secret}m([0-9a-f]{{6}})")

        self._break = f"{self._secret}b"  # where a template wants two texts encoded apart

        spellings = self._controls = tokenizer.control_tokens | self._markers()
        self._spelling = re.compile(f"({any_of([*spellings, self._break])})")
        self._start_of_spelling = re.compile(f"(?={any_of(spellings)})")
        self._beginnings = {text[:end] for text in spellings for end in range(1, len(text))}
        self._longest = max(map(len, spellings), default=0)
        self.tools = ToolPrompting(lambda messages, tools: self._render(messages, {}, tools=tools))

    @classmethod
    def load(cls, folder: Path, tokenizer: Tokenizer, override: Path | None) -> "ChatFormat | None":
        """The operator's template, the checkpoint's, or the family's. None if there is none."""
        path = override or folder / "chat_template.jinja"
        try:
            if override or path.exists():
                if not (source := path.read_text("utf-8-sig")).strip():
                    raise StartupError(f"the chat template in {path} is empty")
            else:
                path, source = folder / "tokenizer_config.json", tokenizer.chat_template or ""
            render_jinja_template([], chat_template=source)  # no conversations: only compiles it
        except (OSError, UnicodeError, jinja2.TemplateSyntaxError) as error:
            raise StartupError(f"the chat template in {path} cannot be used: {error}") from error
        if override or (source and not tokenizer.conventions.overrides_template):
            return cls(tokenizer, source)
        name = format_name(tokenizer)
        return cls(tokenizer, format_source(name), name) if name else None

    def encode(
        self,
        messages: list[Message],
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        add_special_tokens: bool = False,
        variables: dict[str, Any] | None = None,
        tools: list[dict[str, Any]] | None = None,
    ) -> list[int]:
        messages, tools = self.tools.arrange(messages, tools or [])
        text = self._render(
            self._marked(messages),
            self._marked(variables or {}),
            tools=self._marked(tools) or None,
            add_generation_prompt=add_generation_prompt,
            continue_final_message=continue_final_message,
        )
        parts: list[Part] = []
        for index, piece in enumerate(self._spelling.split(text)):
            if index % 2 == 0:
                parts.append(self._mark.sub(lambda mark: chr(int(mark[1], 16)), piece))
            elif piece != self._break:
                parts.append(self._controls[piece])
        vocabulary = self._tokenizer.vocabulary
        takes_prefix = add_special_tokens or self.name in TAKE_PREFIX
        return vocabulary.prefix * takes_prefix + vocabulary.encode_parts(parts, self._controls)

    def _render(self, messages: list[Message], variables: dict[str, Any], **switches: Any) -> str:
        ours: dict[str, Any] = self._tokenizer.named_tokens | switches
        prefix = b"".join(map(self._tokenizer.bytes_of, self._tokenizer.vocabulary.prefix))
        ours |= {"encoding_break": self._break, "prompt_prefix": prefix.decode()}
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
            spelling: token
            for spelling, token in self._tokenizer.vocabulary.added.items()
            if spelling.startswith(("<", "["))
            and spelling in written
            and spelling not in _REASONING_TAGS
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
