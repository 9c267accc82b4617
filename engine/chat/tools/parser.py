"""The tool parser: tells a reply's calls from its content, alike wherever the text is cut."""

import json
from collections.abc import Callable, Generator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from typing import Any, Literal, NamedTuple, TypeVar

import regex
from pydantic import AliasChoices, BaseModel, Field, Json, ValidationError

from lockstep.engine.chat.tools.formats import ToolCallFormat
from lockstep.engine.chat.tools.notation import KeyValues, argument_types, members_of, properties_of
from lockstep.engine.text.vocabularies.vocabulary import any_of

_Result = TypeVar("_Result")
_Waiting = Generator[None, None, _Result]  # it yields whenever it needs more text
_Schema = dict[str, Any]

_NAME = r"(?P<name>[\w.:/-]{1,128}+)"
_KEY = r"(?P<key>[^\s<>=\":,(){}]{1,256}+)"
_OBJECT_HEAD = r'\{\s*"name"\s*:\s*"(?P<name>[^"]*)"\s*,\s*"(?:arguments|parameters)"\s*:'
_END_OF_OBJECT = r', ?"id": ?"\w*"'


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


class _Patterns(NamedTuple):
    """A format's markup, with its white space made optional."""

    opening: "regex.Pattern[str]"  # in text, up to the start of the first `call`
    head: "regex.Pattern[str]"  # up to the `first` character of the arguments
    glue: "regex.Pattern[str]"  # all that may follow a call's arguments


def _loose(markup: str) -> str:
    return r"\s*".join(map(regex.escape, markup.split()))


@cache
def _patterns(call_format: ToolCallFormat) -> _Patterns:
    def named(head: str) -> str:
        return _loose(head).replace("NAME", _NAME)

    marker, other = call_format.marker, call_format.other_head
    lead = _loose(call_format.opening.removeprefix(marker))
    first = r"\s*+(?P<first>\S)" if call_format.key_values else r"\s*+(?P<first>\{)"
    head = f"(?:{named(call_format.head)}|{named(other) or '(?!)'}){first}"
    opening = rf"{regex.escape(marker)}\s*{lead}\s*(?P<call>{head})"
    if other:
        opening += f"|(?P<call>{named(other)}{first})"
    if call_format.is_object:
        head, opening = _OBJECT_HEAD + first, rf"{regex.escape(marker)}[\s[]*(?P<call>\{{)"
    between = call_format.tail, call_format.separator, call_format.closing
    glue = [r"\s", call_format.glue, *filter(None, map(_loose, between))]
    glue += [_END_OF_OBJECT] * call_format.is_object
    patterns = rf"\s{{0,8}}(?:{opening})", head, f"(?:{'|'.join(reversed(glue))})*"
    return _Patterns(*map(regex.compile, patterns))


class ToolParser:
    """Parses the calls in one streamed reply, for any tool-call format.

    A call that begins with a known name streams its arguments, as JSON, while the model writes
    them. Any other object is held until it ends, and if it proves to be no call, it is content.
    """

    def __init__(self, call_format: ToolCallFormat, schemas: Mapping[str, _Schema]) -> None:
        """`schemas` has the parameters of each tool that may be called."""
        self._format = call_format
        self._schemas = schemas
        self._patterns = _patterns(call_format)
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
        is_markup = self._is_after_call or self._is_within_call
        if is_last and not (is_markup or (is_cut and self._is_beginning_call)):
            self._new_content += self._object + self._unread
        return self._new_content, self._new_calls

    @property
    def _is_beginning_call(self) -> bool:
        """Whether all that is held back is the start of a call, short of its arguments."""
        is_announced = self._format.marker in self._unread
        return not self._object and (is_announced or self._call_count > 0)

    def _parse(self) -> _Waiting[None]:
        if self._format.is_bare:
            lead = rf"(?:\s|{self._format.glue})*+{_loose(self._format.opening)}\s*+(?P<call>\S)"
            if found := (yield from self._match(regex.compile(lead))):
                yield from self._calls(found.start("call"))
        while True:
            opening = self._patterns.opening.search(self._unread, partial=True)
            self._new_content += self._take(opening.start() if opening else len(self._unread))
            if not opening or opening.partial:
                yield
            elif not (yield from self._calls(opening.start("call") - opening.start())):
                self._new_content += self._take(opening.start("call") - opening.start() + 1)

    def _calls(self, start: int) -> _Waiting[bool]:
        """Read a run of calls from `start`, and say whether any text was read."""
        if not (yield from self._call(start)):
            return False
        while self._is_after_call:
            while self._patterns.glue.fullmatch(self._unread, partial=True):
                yield
            self._take(self._patterns.glue.match(self._unread).end())
            self._is_after_call = False
            yield from self._call(0)
        return True

    def _call(self, start: int) -> _Waiting[bool]:
        head = yield from self._match(self._patterns.head, start)
        if head and head["name"] in self._schemas:
            self._take(head.start("first"))
            self._begin_call(head["name"], "{")
            self._is_within_call = True
            if notation := self._format.key_values:
                yield from self._key_values(notation, self._schemas[head["name"]])
            else:
                self._take(len("{"))
                yield from self._rest_of_object(self._add_arguments)
            self._is_within_call, self._is_after_call = False, True
            return True
        if not (self._format.is_object and self._unread.startswith("{", start)):
            return False

        self._object = self._take(start + 1)
        yield from self._rest_of_object(self._hold)
        whole, self._object = self._object, ""
        with suppress(ValidationError):
            if (call := _WholeCall.model_validate_json(whole[start:])).name in self._schemas:
                self._begin_call(call.name, _as_json(call.arguments))
                self._is_after_call = True
        self._new_content += "" if self._is_after_call else whole
        return True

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

    def _key_values(self, notation: KeyValues, schema: _Schema) -> _Waiting[None]:
        """Pass on each argument as JSON, up to the first text that begins none."""
        keys = [
            key for each in (schema, *members_of(schema, schema)) for key in properties_of(each)
        ]
        listed = _key_pattern(notation, f"(?P<key>{any_of(keys)})")
        other, comma = _key_pattern(notation, _KEY), ""
        after = notation.value[1]
        end = r"\n?" * after.startswith("\n") + regex.escape(after.strip())
        while pair := (yield from self._match(listed)) or (yield from self._match(other)):
            self._take(pair.end())
            self._add_arguments(f"{comma}{_as_json(pair['key'])}: ")
            types, comma, pieces = argument_types(pair["key"], schema), ", ", list[str]()
            if not notation.has_raw_strings:
                yield from self._literal(notation, pieces.append)
            elif pair["text"] or (not notation.text and types == {"string"}):
                self._add_arguments('"')
                yield from self._past(end, lambda text: self._add_arguments(_as_json(text)[1:-1]))
                self._add_arguments('"')
                continue
            else:
                yield from self._past(end, pieces.append)
            self._add_arguments(_as_json(notation.read("".join(pieces), types)))
        self._add_arguments("}")

    def _literal(self, notation: KeyValues, keep: Callable[[str], None]) -> _Waiting[None]:
        """Pass the text to `keep`, up to a comma or a closing bracket that is not its own."""
        quotes, depth = (notation.quote or "'", '"'), 0
        # A whole match outranks an earlier partial one, so a `"` within a quote must not match.
        lead = regex.escape(notation.quote.partition('"')[0]) or "(?!)"
        marks = rf'{regex.escape(quotes[0])}|(?<!{lead})"|[][(){{}},]'
        while True:
            mark = yield from self._past(marks, keep)
            if not depth and mark in ",)]}":
                self._unread = mark + self._unread
                return
            keep(mark)
            depth += (mark in "([{") - (mark in ")]}")
            ending = regex.escape(mark) + r"|(?s:\\.)" * (mark != notation.quote)
            while mark in quotes:
                keep(found := (yield from self._past(ending, keep)))
                mark = "" if found == mark else mark

    def _past(self, pattern: str, keep: Callable[[str], None]) -> _Waiting[str]:
        """Pass the text to `keep` up to a match, and then read and return that."""
        while True:
            found = regex.search(pattern, self._unread, partial=True)
            keep(self._take(found.start() if found else len(self._unread)))
            if found and not found.partial:
                return self._take(len(found[0]))
            yield

    def _match(self, pattern: "regex.Pattern[str]", start: int = 0) -> _Waiting[Any]:
        """The match at `start`, or None, once more text could not change that."""
        while (match := pattern.match(self._unread, start, partial=True)) and match.partial:
            yield
        return match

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


def _key_pattern(notation: KeyValues, key: str) -> "regex.Pattern[str]":
    def before(markup: str) -> str:
        return _loose(markup).replace("KEY", key) + r"\n" * markup.endswith("\n")

    text = before(notation.text[0]) if notation.text else "(?!)"
    return regex.compile(rf"[\s,]*+(?:(?P<text>{text})|{before(notation.value[0])})")


def _as_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
