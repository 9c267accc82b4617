"""Parses a body that is large only for its pictures, which the limits on text need not count."""

import re
import secrets
from typing import Any

from pydantic_core import from_json

from lockstep.engine.json_reading import parse_json

_LEAST_BYTES = 4096  # of a picture that is worth setting aside
# Within a JSON string a quote is escaped, so these can only be keys, or the end of one.
_PICTURE = re.compile(rb'"(?:url|image_url|data)"\s{0,64}:\s{0,64}(")[^"]{%d}' % _LEAST_BYTES)


def parse_with_images(content: bytes, most_other_bytes: int) -> Any:
    """Raises `OverflowError` if too much is not pictures, and `ValueError` if it is not JSON."""
    pictures: dict[str, str] = {}  # by the text that stands in for each
    rest, end = bytearray(), 0
    while found := _PICTURE.search(content, end, end + most_other_bytes - len(rest)):
        start = found.start(1)
        stop = content.index(b'"', found.end()) + 1
        if content[stop - 2 : stop] == b'\\"':  # no picture has a quote in it
            rest += content[end:stop]
        else:
            pictures[stand_in := secrets.token_hex(16)] = from_json(content[start:stop])
            rest += content[end:start] + f'"{stand_in}"'.encode()
        end = stop
    if len(rest) + len(content) - end > most_other_bytes:
        raise OverflowError
    fields = parse_json(bytes(rest + content[end:]))
    _put_back(fields, pictures)
    if pictures:  # they were not where pictures go
        raise OverflowError
    return fields


def _put_back(value: Any, pictures: dict[str, str]) -> None:
    match value:
        case {"type": "image_url", "image_url": {"url": str()} as holder}:
            key = "url"
        case {"type": "image_url" | "input_image", "image_url": str()} as holder:
            key = "image_url"
        case {"type": "image", "source": {"data": str()} as holder}:
            key = "data"
        case dict() | list():
            for item in value.values() if isinstance(value, dict) else value:
                _put_back(item, pictures)
            return
        case _:
            return
    holder[key] = pictures.pop(holder[key], holder[key])
