"""Parses JSON a little at a time. A parser holds the GIL, for up to a second on 8 MiB."""

import re
from collections.abc import Iterator
from typing import Any

import msgspec
import numpy as np
from pydantic_core import from_json

PIECE_BYTES = 2**16
MAX_DEPTH = 200  # as in pydantic's parser
MAX_NODES = 2**18  # arrays, objects and keys: each is work for every garbage collection

_DEPTH_CHANGE = np.array([(byte in b"[{") - (byte in b"]}") for byte in range(256)], np.int8)
_IS_NODE = np.array([byte in b"[{:" for byte in range(256)])
_SPACE = re.compile(rb"\s*")


def parse_json(content: bytes) -> Any:
    """Parse, or raise `ValueError`. Past `PIECE_BYTES`, call it on a thread."""
    if len(content) <= PIECE_BYTES:
        return from_json(content)
    try:
        msgspec.json.decode(content, type=msgspec.Raw)  # quick, since it only checks the syntax
    except RecursionError:
        raise _too_deep() from None
    return _Document(content).value(0, len(content), depth=0)


class _Document:
    """Valid JSON, and the commas at which it can be cut."""

    def __init__(self, content: bytes) -> None:
        self._content = content
        self._unescaped = _without_escaped_quotes(content)
        text = np.frombuffer(self._unescaped, np.uint8)
        text = text * ~np.logical_xor.accumulate(text == ord('"'))  # strings become zeros
        if np.count_nonzero(_IS_NODE[text]) > MAX_NODES:
            raise ValueError(f"it has over {MAX_NODES} arrays, objects and keys")
        depths = _DEPTH_CHANGE[text].cumsum(dtype=np.int32)
        if depths.max() > MAX_DEPTH:
            raise _too_deep()
        self._commas = np.flatnonzero(text == ord(","))
        self._comma_depths = depths[self._commas]

    def value(self, start: int, stop: int, depth: int) -> Any:
        """The one between these offsets, which lies within `depth` arrays and objects."""
        if stop - start > PIECE_BYTES and (space := _SPACE.match(self._content, start)):
            match self._content[(start := space.end()) : start + 1]:
                case b"[":
                    return self._array(start + 1, self._content.rindex(b"]", 0, stop), depth + 1)
                case b"{":
                    return self._object(start + 1, self._content.rindex(b"}", 0, stop), depth + 1)
        return from_json(self._content[start:stop])

    def _array(self, start: int, stop: int, depth: int) -> list[Any]:
        items = []
        for first, end in self._runs(start, stop, depth):
            if end - first <= PIECE_BYTES:
                items += from_json(b"[%b]" % self._content[first:end])
            else:
                items.append(self.value(first, end, depth))
        return items

    def _object(self, start: int, stop: int, depth: int) -> dict[str, Any]:
        members: dict[str, Any] = {}
        for first, end in self._runs(start, stop, depth):
            if end - first <= PIECE_BYTES:
                members |= from_json(b"{%b}" % self._content[first:end])
            else:
                key_end = self._unescaped.index(b'"', self._unescaped.index(b'"', first) + 1)
                colon = self._content.index(b":", key_end)
                members[from_json(self._content[first:colon])] = self.value(colon + 1, end, depth)
        return members

    def _runs(self, start: int, stop: int, depth: int) -> Iterator[tuple[int, int]]:
        """Cuts a container's inside into runs of items. One longer than a piece has one item."""
        if _SPACE.fullmatch(self._content, start, stop):
            return
        inside = slice(*self._commas.searchsorted([start, stop]))
        ends = np.append(self._commas[inside][self._comma_depths[inside] == depth], stop)
        while start < stop:
            nearest, too_far = ends.searchsorted([start, start + PIECE_BYTES])
            end = int(ends[max(nearest, too_far - 1)])
            yield start, end
            start = end + 1


def _without_escaped_quotes(content: bytes) -> bytes:
    """A copy of the same length, in which every quote begins or ends a string."""
    copy = bytearray()
    while len(copy) < len(content):
        piece = content[len(copy) : len(copy) + PIECE_BYTES]
        piece = piece.replace(b"\\\\", b"__").replace(b'\\"', b"__")
        copy += piece + b"_" if piece.endswith(b"\\") else piece  # with the byte that it escapes
    return bytes(copy)


def _too_deep() -> ValueError:
    return ValueError(f"it is nested over {MAX_DEPTH} deep")
