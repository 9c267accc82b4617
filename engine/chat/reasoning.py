"""The reasoning with which a reply may begin: its formats, and the parser that splits it off."""

import math
from dataclasses import dataclass
from typing import Literal, get_args

import regex

ReasoningEffort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
EFFORTS: tuple[ReasoningEffort, ...] = get_args(ReasoningEffort)
ReasoningStart = Literal["open", "optional", "never"]  # open: the prompt has written the start tag


@dataclass(frozen=True)
class ReasoningFormat:
    """The tags between which a model reasons."""

    start: str
    end: str
    efforts: tuple[ReasoningEffort, ...] = EFFORTS  # that its models were trained on
    # For a format in which reasoning, the answer and each call are messages of their own.
    next_message: str = ""
    answer_header: str = ""
    other_headers: tuple[str, ...] = ()

    @property
    def start_pattern(self) -> str:
        """How a reply that reasons begins, unless its prompt ends with the start tag."""
        return rf"\s{{0,8}}{regex.escape(self.start, literal_spaces=True)}"

    @property
    def headers(self) -> tuple[str, ...]:
        """The markup that is no part of the content around it."""
        every = self.next_message, self.answer_header, self.end, *self.other_headers
        return every if self.answer_header else ()

    @property
    def markup(self) -> str:
        return "".join([self.start, self.end, *self.headers])


THINK = ReasoningFormat("<think>", "</think>")

# By vLLM's names for its parsers.
REASONING_PARSERS = {
    "openai_gptoss": ReasoningFormat(
        "<|channel|>analysis<|message|>",
        "<|end|>",
        efforts=("low", "medium", "high"),
        next_message="<|start|>assistant",
        answer_header="<|channel|>final<|message|>",
        other_headers=("<|channel|>commentary<|message|>",),
    ),
    "gemma4": ReasoningFormat("<|channel>thought\n", "<channel|>"),
    "mistral": ReasoningFormat("[THINK]", "[/THINK]"),
    "qwen3": THINK,
}


def format_written_by(template: str) -> ReasoningFormat | None:
    """The format whose tags a template's source has. A newline in it may be an escape."""
    return next((it for it in REASONING_PARSERS.values() if it.start.strip() in template), None)


class ReasoningParser:
    """Splits a streamed reply into reasoning and what follows, alike wherever the text is cut."""

    def __init__(self, tags: ReasoningFormat, is_open: bool, keeps_tags: bool) -> None:
        """Reasoning `is_open` if the prompt has written the start tag."""
        # How far into the reply's text the reasoning goes. None until it is known to begin or not.
        self.extent: float | None = math.inf if is_open else None
        self._characters = 0
        self._start = regex.compile(tags.start_pattern)
        self._end = regex.compile(regex.escape(tags.end))
        self._keeps_tags = keeps_tags
        self._held = ""  # it may prove to be the beginning of a tag
        self._newlines = 0 if keeps_tags else 2  # that may yet follow the end tag, as part of it

    def add(self, text: str, is_last: bool) -> tuple[str, str]:
        """The new reasoning, and the new text after it."""
        self._characters += len(text)
        text, self._held = self._held + text, ""
        start_tag = ""
        if self.extent is None:
            start = self._start.match(text, partial=not is_last)
            if start and start.partial:
                self._held = text
                return "", ""
            if not start:
                self.extent = self._newlines = 0
            else:
                self.extent = math.inf
                start_tag, text = start[0] * self._keeps_tags, text[start.end() :]
        if self.extent != math.inf:
            return "", self._answer(text)

        if not (end := self._end.search(text, partial=not is_last)):
            return start_tag + text, ""
        if end.partial:
            self._held = end[0]
            return start_tag + text[: end.start()], ""
        self.extent = self._characters - len(text) + end.end()
        reasoning = start_tag + text[: end.end() if self._keeps_tags else end.start()]
        return reasoning, self._answer(text[end.end() :])

    def _answer(self, text: str) -> str:
        while self._newlines and text.startswith("\n"):
            text, self._newlines = text[1:], self._newlines - 1
        self._newlines *= not text
        return text


class HeaderFilter:
    """Takes a format's message headers out of streamed content."""

    def __init__(self, tags: ReasoningFormat) -> None:
        self._header = regex.compile("|".join(map(regex.escape, tags.headers)))
        self._held = ""

    def add(self, text: str, is_last: bool) -> str:
        text, self._held, kept = self._held + text, "", []
        while text and (header := self._header.search(text, partial=not is_last)):
            kept.append(text[: header.start()])
            text, self._held = text[header.end() :], header[0] * header.partial
        return "".join([*kept, text])
