"""The tool parser: tells a reply's calls from its content, alike wherever the text is cut."""

import json
from collections.abc import Callable, Collection, Generator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Literal, TypeVar

import regex
from pydantic import AliasChoices, BaseModel, Field, Json, ValidationError

from lockstep.engine.chat.tools.formats import ToolCallFormat

_Result = TypeVar("_Result")
_Waiting = Generator[None, None, _Result]  # it yields whenever it needs more text

_HEAD = regex.compile(r'\{\s*"name"\s*:\s*"([^"]*)"\s*,\s*"(?:arguments|parameters)"\s*:\s*\{')
_END_OF_CALL = r', ?"id": ?"\w*"|[\s}]'


@dataclass
class ToolCallDelta:
    """A piece of the reply's call number `index`."""

    index: int
    name: str | None  # only in a call's first piece
    arguments: str = ""


class _WholeCall(BaseModel):
    name: str
    arguments: dict[str, Any] | Json[dict[str, Any]] = Field(
        {}, validation_alias=AliasChoices("arguments", "parameters")
    )


class ToolParser:
    """Parses the calls in one streamed reply, for any tool-call format.

    A call that begins with a known name streams its arguments as the model writes them. Any other
    object is held until it ends, and if it proves to be no call, it is content.
    """

    def __init__(self, call_format: ToolCallFormat, names: Collection[str]) -> None:
        self._format = call_format
        self._names = names
        self._opening = regex.compile(rf"\s{{0,8}}{regex.escape(call_format.marker)}[\s[]*\{{")
        self._glue = regex.compile(f"(?:{_END_OF_CALL}|{call_format.glue})*")
        self._unread = ""
        self._object = ""  # read, but not yet known to be a call
        self._call_count = 0
        self._is_within_call = False
        self._is_after_call = False
        self._new_content = ""
        self._new_calls: list[ToolCallDelta] = []
        self._parser = self._parse()

    @property
    def has_whole_calls(self) -> bool:
        """Whether the reply has made a call, and is not in the middle of one."""
        return self._call_count > 0 and not self._is_within_call

    def add(
        self, text: str, is_last: bool, is_cut: bool = False
    ) -> tuple[str, list[ToolCallDelta]]:
        """The new content and calls. A reply `is_cut` if a limit or a stop string ended it."""
        self._unread += text
        self._new_content, self._new_calls = "", []
        next(self._parser)
        if is_last and not (self._is_after_call or (is_cut and self._is_beginning_call)):
            self._new_content += self._object + self._unread
        return self._new_content, self._new_calls

    @property
    def _is_beginning_call(self) -> bool:
        """Whether all that is held back is the start of a call, short of its arguments."""
        is_announced = self._format.marker in self._unread
        return not self._object and (is_announced or self._call_count > 0)

    def _parse(self) -> _Waiting[None]:
        if self._format.is_bare:
            yield from self._calls((yield from self._length_of_glue()))
        while True:
            opening = self._opening.search(self._unread, partial=True)
            self._new_content += self._take(opening.start() if opening else len(self._unread))
            if opening and not opening.partial:
                yield from self._calls(len(opening[0]) - 1)
            else:
                yield

    def _calls(self, start: int) -> _Waiting[None]:
        while self._unread.startswith("{", start) and (yield from self._call(start)):
            self._is_after_call = True
            self._take((yield from self._length_of_glue()))
            self._is_after_call, start = False, 0

    def _call(self, start: int) -> _Waiting[bool]:
        """Read the object at `start`, and say whether it was a call."""
        while (head := _HEAD.match(self._unread, start, partial=True)) and head.partial:
            yield
        if head and head[1] in self._names:
            self._take(head.end())
            self._begin_call(head[1], "{")
            self._is_within_call = True
            yield from self._rest_of_object(self._add_arguments)
            self._is_within_call = False
            return True

        self._object = self._take(start + 1)
        yield from self._rest_of_object(self._hold)
        whole, self._object = self._object, ""
        with suppress(ValidationError):
            if (call := _WholeCall.model_validate_json(whole[start:])).name in self._names:
                self._begin_call(call.name, json.dumps(call.arguments, ensure_ascii=False))
                return True
        self._new_content += whole
        return False

    def _rest_of_object(self, keep: Callable[[str], None]) -> _Waiting[None]:
        """Pass the text to `keep`, up to the brace that closes the object now open."""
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

    def _length_of_glue(self) -> _Waiting[int]:
        while self._glue.fullmatch(self._unread, partial=True):
            yield
        return int(self._glue.match(self._unread).end())

    def _begin_call(self, name: str, arguments: str) -> None:
        self._new_calls.append(ToolCallDelta(self._call_count, name, arguments))
        self._call_count += 1

    def _add_arguments(self, text: str) -> None:
        if self._new_calls:
            self._new_calls[-1].arguments += text
        elif text:
            self._new_calls.append(ToolCallDelta(self._call_count - 1, None, text))

    def _hold(self, text: str) -> None:
        self._object += text

    def _take(self, length: int) -> str:
        taken, self._unread = self._unread[:length], self._unread[length:]
        return taken
