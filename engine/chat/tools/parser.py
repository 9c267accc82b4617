"""Tells a reply's calls from its text as it arrives, alike wherever the reply is cut."""

import json
from collections.abc import Callable, Collection, Generator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Literal, TypeVar

import regex
from pydantic import AliasChoices, BaseModel, Field, Json, ValidationError

from lockstep.engine.chat.tools.formats import THOUGHT_END, THOUGHT_START, ToolCallFormat

_Result = TypeVar("_Result")
_Waiting = Generator[None, None, _Result]  # it yields whenever it needs more text

_HEAD = regex.compile(r'\{\s*"name"\s*:\s*"([^"]*)"\s*,\s*"(?:arguments|parameters)"\s*:\s*\{')
_THOUGHT_START = regex.compile(rf"\s{{0,8}}{THOUGHT_START}")
_THOUGHT_END = regex.compile(THOUGHT_END)
_END_OF_CALL = r', ?"id": ?"\w*"|[\s}]'


@dataclass
class ToolCallDelta:
    index: int
    name: str | None  # only in a call's first piece
    arguments: str = ""


@dataclass
class Reading:
    text: str = ""
    calls: list[ToolCallDelta] = field(default_factory=list)


class _WholeCall(BaseModel):
    name: str
    arguments: dict[str, Any] | Json[dict[str, Any]] = Field(
        {}, validation_alias=AliasChoices("arguments", "parameters")
    )


class ToolParser:
    """A call that begins with a known name streams its arguments as the model writes them.

    Any other object is held until it ends. If it proves to be no call, it is text.
    A forced reply has no text: what is not a call is the markup of one that was cut short.
    """

    def __init__(
        self,
        dialect: ToolCallFormat,
        names: Collection[str],
        is_forced: bool = False,
        is_thinking: bool = False,
    ) -> None:
        """The model is thinking from the start if its prompt has opened a thought."""
        self.call_count = 0
        self.is_within_call = False
        self._dialect = dialect
        self._names = names
        self._is_forced = is_forced
        self._opening = regex.compile(rf"\s{{0,8}}{regex.escape(dialect.marker)}[\s[]*\{{")
        self._glue = regex.compile(f"(?:{_END_OF_CALL}|{dialect.glue})*")
        self._unread = ""
        self._object = ""  # read, but not yet known to be a call
        self._is_after_call = False
        self._news = Reading()
        self._parser = self._parse(is_thinking)

    def add(self, text: str, is_last: bool, is_cut: bool = False) -> Reading:
        """A reply is cut if a limit or a stop string ended it, and not the model."""
        self._unread += text
        self._news = Reading()
        next(self._parser)
        if is_last and not (self._is_after_call or (is_cut and self._is_beginning_call)):
            self._news.text += self._object + self._unread
        return Reading(calls=self._news.calls) if self._is_forced else self._news

    @property
    def _is_beginning_call(self) -> bool:
        """Whether all that is held back is the start of a call, short of its arguments."""
        is_announced = self._dialect.marker in self._unread
        return not self._object and (is_announced or bool(self.call_count))

    def _parse(self, is_thinking: bool) -> _Waiting[None]:
        if is_thinking or (yield from self._match(_THOUGHT_START, 0)):
            yield from self._thought()
        if self._dialect.is_bare:
            yield from self._calls((yield from self._length_of_glue()))
        while True:
            opening = self._opening.search(self._unread, partial=True)
            self._news.text += self._take(opening.start() if opening else len(self._unread))
            if opening and not opening.partial:
                yield from self._calls(len(opening[0]) - 1)
            else:
                yield

    def _thought(self) -> _Waiting[None]:
        while not (end := _THOUGHT_END.search(self._unread, partial=True)) or end.partial:
            self._news.text += self._take(end.start() if end else len(self._unread))
            yield
        self._news.text += self._take(end.end())

    def _calls(self, start: int) -> _Waiting[None]:
        while self._unread.startswith("{", start) and (yield from self._call(start)):
            self._is_after_call = True
            self._take((yield from self._length_of_glue()))
            self._is_after_call, start = False, 0

    def _call(self, start: int) -> _Waiting[bool]:
        """Read the object at `start`, and say whether it was a call."""
        head = yield from self._match(_HEAD, start)
        if head and head[1] in self._names:
            self._take(head.end())
            self._begin_call(head[1], "{")
            self.is_within_call = True
            yield from self._rest_of_object(self._add_arguments)
            self.is_within_call = False
            return True

        self._object = self._take(start + 1)
        yield from self._rest_of_object(self._hold)
        whole, self._object = self._object, ""
        with suppress(ValidationError):
            if (call := _WholeCall.model_validate_json(whole[start:])).name in self._names:
                self._begin_call(call.name, json.dumps(call.arguments, ensure_ascii=False))
                return True
        self._news.text += whole
        return False

    def _rest_of_object(self, keep: Callable[[str], None]) -> _Waiting[None]:
        depth = 1
        place: Literal["outside", "string", "escape"] = "outside"
        while True:
            for length, character in enumerate(self._unread, start=1):
                if place == "escape":
                    place = "string"
                elif character == '"':
                    place = "string" if place == "outside" else "outside"
                elif place == "string":
                    place = "escape" if character == "\\" else "string"
                elif not (depth := depth + (character == "{") - (character == "}")):
                    keep(self._take(length))
                    return
            keep(self._take(len(self._unread)))
            yield

    def _match(self, pattern: regex.Pattern, start: int) -> _Waiting[regex.Match | None]:
        while (found := pattern.match(self._unread, start, partial=True)) and found.partial:
            yield
        return found

    def _length_of_glue(self) -> _Waiting[int]:
        while self._glue.fullmatch(self._unread, partial=True):
            yield
        return int(self._glue.match(self._unread).end())

    def _begin_call(self, name: str, arguments: str) -> None:
        self._news.calls.append(ToolCallDelta(self.call_count, name, arguments))
        self.call_count += 1

    def _add_arguments(self, text: str) -> None:
        if self._news.calls:
            self._news.calls[-1].arguments += text
        elif text:
            self._news.calls.append(ToolCallDelta(self.call_count - 1, None, text))

    def _hold(self, text: str) -> None:
        self._object += text

    def _take(self, length: int) -> str:
        taken, self._unread = self._unread[:length], self._unread[length:]
        return taken
