"""The reasoning with which a reply may begin: its format, and the parser that splits it off."""

from dataclasses import dataclass
from typing import Literal

import regex


@dataclass(frozen=True)
class ReasoningFormat:
    """The tags between which a model reasons."""

    start: str
    end: str

    @property
    def start_pattern(self) -> str:
        """How a reply that reasons begins, unless its prompt ends with the start tag."""
        return rf"\s{{0,8}}{regex.escape(self.start)}"


THINK = ReasoningFormat("<think>", "</think>")


class ReasoningParser:
    """Splits a streamed reply into reasoning and what follows, alike wherever the text is cut."""

    def __init__(self, tags: ReasoningFormat, is_open: bool, keeps_tags: bool) -> None:
        """Reasoning `is_open` if the prompt has written the start tag."""
        self._start = regex.compile(tags.start_pattern)
        self._end = regex.compile(regex.escape(tags.end))
        self._keeps_tags = keeps_tags
        self._place: Literal["before", "within", "after"] = "within" if is_open else "before"
        self._held = ""  # it may prove to be the beginning of a tag

    def add(self, text: str, is_last: bool) -> tuple[str, str]:
        """The new reasoning, and the new text after it."""
        text, self._held = self._held + text, ""
        start_tag = ""
        if self._place == "before":
            start = self._start.match(text, partial=not is_last)
            if start and start.partial:
                self._held = text
                return "", ""
            self._place = "within" if start else "after"
            if start:
                start_tag, text = start[0] * self._keeps_tags, text[start.end() :]
        if self._place == "after":
            return "", text

        if not (end := self._end.search(text, partial=not is_last)):
            return start_tag + text, ""
        if end.partial:
            self._held = end[0]
            return start_tag + text[: end.start()], ""
        self._place = "after"
        return start_tag + text[: end.end() if self._keeps_tags else end.start()], text[end.end() :]
