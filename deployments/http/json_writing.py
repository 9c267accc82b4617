"""Writes JSON a little at a time, so that a large reply never exists as Python objects."""

import secrets
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any

from pydantic_core import to_json

_PLACEHOLDER = secrets.token_hex(16)  # no caller knows it, so none can put it in a reply
_WRITTEN_PLACEHOLDER = to_json(_PLACEHOLDER)


class LazyList:
    """A JSON array whose items are made, written and dropped, `batch` at a time."""

    def __init__(self, items: Iterable[Any], batch: int = 32) -> None:
        self._items = items
        self._batch = batch

    def batches(self) -> Iterator[list[Any]]:
        items = iter(self._items)
        while batch := list(islice(items, self._batch)):
            yield batch


def json_pieces(value: Any, ensure_ascii: bool = False) -> Iterator[bytes]:
    """Joined, they are `value` as JSON. Whatever is large in it belongs in a `LazyList`."""

    def pieces(value: Any, part: slice) -> Iterator[bytes]:
        put_off: list[LazyList] = []

        def placeholder(lazy: LazyList) -> str:
            put_off.append(lazy)
            return _PLACEHOLDER

        written = to_json(value, ensure_ascii=ensure_ascii, fallback=placeholder)[part]
        first, *others = written.split(_WRITTEN_PLACEHOLDER)
        yield first
        for lazy, following in zip(put_off, others, strict=True):
            yield b"["
            for number, batch in enumerate(lazy.batches()):
                if number:
                    yield b","
                yield from pieces(batch, slice(1, -1))  # without the batch's own brackets
            yield b"]" + following

    return pieces(value, slice(None))
