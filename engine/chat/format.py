"""Renders a conversation to token ids, so that only the template can write a control token.

Before rendering, any spelling of a control token in the caller's text is broken with a secret
mark. The spellings that remain are the template's own, and become ids. The marks are then undone,
and what lies between those ids is encoded as plain text. Text that quotes no control token gets
exactly the ids that transformers gives it.
"""

import re
import secrets
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import jinja2
from transformers.utils.chat_template_utils import render_jinja_template

from lockstep.engine.chat.built_in import (
    STOP_STRINGS,
    TAKE_PREFIX,
    format_name,
    format_names,
    format_source,
    missing_token,
)
from lockstep.engine.chat.messages import Message
from lockstep.engine.chat.reasoning import (
    REASONING_PARSERS,
    THINK,
    ReasoningEffort,
    format_written_by,
)
from lockstep.engine.chat.template import ChatTemplate
from lockstep.engine.errors import StartupError
from lockstep.engine.files import read_optional_json
from lockstep.engine.multimodal.loading import LoadedImages
from lockstep.engine.text.tokenizer import Tokenizer
from lockstep.engine.text.vocabularies.vocabulary import Part, any_of

TextCheck = Callable[[str], None]  # sees a rendered prompt before it is tokenised, and may raise

_TEMPLATE_FILES = {
    "default": "chat_template.jinja",
    "tool_use": "additional_chat_templates/tool_use.jinja",
}


class ChatOptions(NamedTuple):
    """What an operator decides about chats, in place of what the template shows."""

    reasoning_parser: str = "auto"
    tool_call_parser: str = "auto"
    variables: dict[str, Any] | None = None  # for the template, unless a request sets them


_FROM_TEMPLATE = ChatOptions()


class ChatFormat:
    """How one model chats: its templates, and its formats for tool calls and for reasoning."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        source: str,
        built_in: str | None = None,
        tool_use: str | None = None,
        options: ChatOptions = _FROM_TEMPLATE,
    ) -> None:
        """`tool_use` is the source of a template for conversations that have tools."""
        self.name = built_in or "the checkpoint's template"
        self.source = source
        self.stop_strings = STOP_STRINGS.get(self.name, [])
        named, written = options.reasoning_parser, format_written_by(source)
        self.reasoning = REASONING_PARSERS.get(named) or written or THINK
        self.reasons = bool(written) if named == "auto" else named != "none"
        self._variables = options.variables or {}
        self.tokenizer = tokenizer
        self._secret = secrets.token_hex(16)
        self._mark = re.compile(rf"{self._secret}m([0-9a-f]{{6}})")
        self._break = f"{self._secret}b"  # where a template wants two texts encoded apart

        prefix = b"".join(map(tokenizer.bytes_of, tokenizer.vocabulary.prefix)).decode()
        constants = tokenizer.named_tokens | {
            "encoding_break": self._break,
            "prompt_prefix": prefix,
        }
        parser = options.tool_call_parser
        self._default = self._for_tools = ChatTemplate(source, constants, parser)
        if tool_use:
            self._for_tools = ChatTemplate(tool_use, constants, parser, is_for_tools=True)
        self.tools = self._for_tools.tools

        spellings = self._controls = tokenizer.control_tokens | self._markers()
        self._spelling = re.compile(f"({any_of([*spellings, self._break])})")
        self._quoted = re.compile(any_of(spellings))
        self._beginnings = {text[:end] for text in spellings for end in range(1, len(text))}
        self._longest = max(map(len, spellings), default=0)

    @classmethod
    def load(
        cls,
        model: Path,
        tokenizer: Tokenizer,
        override: Path | None,
        options: ChatOptions = _FROM_TEMPLATE,
    ) -> "ChatFormat | None":
        """The operator's template, the tokenizer's, or the one built in for the folder `model`.

        None if there is none. `override` is a file, or the name of a built-in format.
        """
        if override and override.name in format_names() and not override.is_file():
            return cls.built_in(tokenizer, override.name, options)
        if override:
            return cls(tokenizer, _checked(override), options=options)
        stored = {} if tokenizer.conventions.overrides_template else _stored(tokenizer, model)
        if source := stored.get("default") or stored.get("tool_use"):
            return cls(tokenizer, source, tool_use=stored.get("tool_use"), options=options)
        name = format_name(tokenizer, model)
        return cls(tokenizer, format_source(name), name, options=options) if name else None

    @classmethod
    def built_in(
        cls, tokenizer: Tokenizer, name: str, options: ChatOptions = _FROM_TEMPLATE
    ) -> "ChatFormat":
        if (token := missing_token(name, tokenizer)) is not None:
            raise StartupError(f"the {name} chat format needs {token}, which this tokenizer lacks")
        return cls(tokenizer, format_source(name), name, options=options)

    def variables(self, effort: ReasoningEffort | None) -> dict[str, Any]:
        """The operator's variables, and those by which templates are told how hard to think."""
        return self._variables | (
            self._default.effort_variables(effort, self.reasoning.efforts) if effort else {}
        )

    def encode(
        self,
        messages: list[Message],
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        add_special_tokens: bool = False,
        variables: dict[str, Any] | None = None,
        tools: list[dict[str, Any]] | None = None,
        check: TextCheck | None = None,
        images: LoadedImages | None = None,
    ) -> list[int]:
        """The token ids of messages and tools that are already in a template's form."""
        text = (self._for_tools if tools else self._default).render(
            messages,
            tools or [],
            variables or {},
            self._marked,
            add_generation_prompt=add_generation_prompt,
            continue_final_message=continue_final_message,
        )
        if images:
            text = images.expand(text)
        if check:
            check(self._unmarked(text).replace(self._break, ""))
        parts: list[Part] = []
        for index, piece in enumerate(self._spelling.split(text)):
            if index % 2 == 0:
                parts.append(self._unmarked(piece))
            elif piece != self._break:
                parts.append(self._controls[piece])
        vocabulary = self.tokenizer.vocabulary
        takes_prefix = add_special_tokens or self.name in TAKE_PREFIX
        return vocabulary.prefix * takes_prefix + vocabulary.encode_parts(parts, self._controls)

    def _markers(self) -> dict[str, int]:
        """Added tokens that the template writes. They mark turns even if not flagged as special."""
        turns = [{"role": role, "content": "a"} for role in ("system", "user", "assistant", "user")]
        written = "".join(  # a marker may be put together from pieces
            template.source + template.sample(turns) + template.sample(turns[1:])
            for template in {self._default, self._for_tools}
        )
        return {
            spelling: token
            for spelling, token in self.tokenizer.vocabulary.added.items()
            if spelling.startswith(("<", "["))
            and spelling in written
            # These are part of a reply's text, which templates take apart.
            and spelling not in (self.reasoning.start, self.reasoning.end)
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
        starts = {
            at
            for at in range(max(0, end - self._longest), end)
            if value[at:end] in self._beginnings
        }
        match = self._quoted.search(value)
        while match:  # spellings may overlap
            starts.add(match.start())
            match = self._quoted.search(value, match.start() + 1)
        pieces, copied = [], 0
        for start in sorted(starts):
            pieces += [value[copied:start], f"{self._secret}m{ord(value[start]):06x}"]
            copied = start + 1
        return "".join(pieces) + value[copied:]

    def _unmarked(self, text: str) -> str:
        return self._mark.sub(lambda mark: chr(int(mark[1], 16)), text)


def _stored(tokenizer: Tokenizer, model: Path) -> dict[str, str]:
    """The tokenizer's templates by name. As in transformers, files outrank its config.

    A multimodal model may have only its processor's.
    """
    folder = tokenizer.folder or model
    paths = {name: folder / file for name, file in _TEMPLATE_FILES.items()}
    found = {name: _checked(path) for name, path in paths.items() if path.exists()} or {
        name: _checked(folder / "tokenizer_config.json", source)
        for name, source in tokenizer.chat_templates.items()
        if source and name in _TEMPLATE_FILES
    }
    if not found and (
        source := read_optional_json(path := folder / "chat_template.json").get("chat_template")
    ):
        return {"default": _checked(path, str(source))}
    return found


def _checked(path: Path, source: str | None = None) -> str:
    """A template that compiles: the file at `path`, or the `source` that was found in it."""
    try:
        if not (source := source or path.read_text("utf-8-sig")).strip():
            raise StartupError(f"the chat template in {path} is empty")
        render_jinja_template([], chat_template=source)  # no conversations: only compiles it
    except (OSError, UnicodeError, jinja2.TemplateSyntaxError) as error:
        raise StartupError(f"the chat template in {path} cannot be used: {error}") from error
    return source
