"""Reading bounded bodies, and writing replies and event streams."""

import asyncio
import codecs
import time
import zlib
from collections import deque
from collections.abc import AsyncGenerator, AsyncIterator, Iterable, Iterator
from contextlib import aclosing
from itertools import chain
from typing import Any, TypeVar

from pydantic import BaseModel
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response, StreamingResponse
from starlette.types import Message, Receive, Scope, Send

from lockstep.deployments.frontend.errors import naming_the_field
from lockstep.deployments.http.image_bodies import parse_with_images
from lockstep.deployments.http.json_writing import json_pieces
from lockstep.deployments.pacing import paced
from lockstep.engine.errors import RequestError
from lockstep.engine.json_reading import PIECE_BYTES, parse_json

MAX_BODY_BYTES = 8 * 2**20
MAX_IMAGE_BODY_BYTES = 64 * 2**20  # of which all but the above must be pictures
MAX_REPLY_BYTES = 512 * 2**20

_WRITE_BYTES = 2**18
_GZIP_OR_DEFLATE = zlib.MAX_WBITS | 32
_KEEP_ALIVE_S = 10
_COMMENT = {"type": "http.response.body", "body": b": waiting\n\n", "more_body": True}
_UNBUFFERED = {"cache-control": "no-cache", "x-accel-buffering": "no"}

Body = TypeVar("Body", bound=BaseModel)


async def read_body(request: Request, schema: type[Body], may_hold_images: bool = False) -> Body:
    is_large = may_hold_images and request.scope["caller"].catalog.takes_images
    content = await read_bytes(request, MAX_IMAGE_BODY_BYTES if is_large else MAX_BODY_BYTES)
    if len(content) <= MAX_BODY_BYTES:
        return await parse_body(content, schema)
    return await asyncio.to_thread(_parse_with_images, content, schema)


def _parse_with_images(content: bytes, schema: type[Body]) -> Body:
    with naming_the_field():
        try:
            fields = parse_with_images(content.removeprefix(codecs.BOM_UTF8), MAX_BODY_BYTES)
        except OverflowError:
            raise HTTPException(
                413, f"apart from its images, the body is over the limit of {MAX_BODY_BYTES} bytes"
            ) from None
        except ValueError as error:
            raise RequestError(f"the request body: invalid JSON: {error}") from error
        return schema.model_validate(fields)


async def parse_body(content: bytes, schema: type[Body]) -> Body:
    def parse_in_pieces() -> Body:
        try:
            fields = parse_json(content)
        except ValueError as error:
            raise RequestError(f"the request body: invalid JSON: {error}") from error
        return schema.model_validate(fields)

    content = content.removeprefix(codecs.BOM_UTF8)
    with naming_the_field():
        if len(content) > PIECE_BYTES:
            return await asyncio.to_thread(parse_in_pieces)
        return schema.model_validate_json(content)


async def read_bytes(request: Request, limit: int = MAX_BODY_BYTES) -> bytes:
    """A call's body, held to the limit both as it is sent and once it is decompressed."""
    _require_within_limit(int(request.headers.get("content-length", 0)), limit)
    body = bytearray()
    async for piece in request.stream():
        body += piece
        _require_within_limit(len(body), limit)

    encoding = request.headers.get("content-encoding", "identity").lower()
    if encoding == "identity":
        return bytes(body)
    if encoding not in ("gzip", "deflate"):
        raise HTTPException(415, "Content-Encoding must be gzip or deflate")
    inflater = zlib.decompressobj(_GZIP_OR_DEFLATE)
    try:
        content = await asyncio.to_thread(inflater.decompress, body, limit + 1)
    except zlib.error as error:
        raise RequestError(f"the request body is not valid {encoding}: {error}") from error
    _require_within_limit(len(content), limit)
    if not inflater.eof or inflater.unused_data:
        raise RequestError(f"the request body is not one whole {encoding} stream")
    return content


async def json_response(
    value: Any, headers: dict[str, str] | None = None, ensure_ascii: bool = False
) -> Response:
    return WholeResponse(await gathered(json_pieces(value, ensure_ascii)), headers)


async def gathered(pieces: Iterable[bytes]) -> deque[bytes]:
    """A reply's bytes, as the writes that will send them."""
    writes, size_bytes = deque[bytes](), 0
    async for write in _writes(pieces):
        writes.append(write)
        if (size_bytes := size_bytes + len(write)) > MAX_REPLY_BYTES:
            raise RequestError(f"the reply is over the limit of {MAX_REPLY_BYTES} bytes")
    return writes


class WholeResponse(Response):
    """A reply of known length that leaves in several writes, each freed once it is sent."""

    def __init__(
        self,
        writes: deque[bytes],
        headers: dict[str, str] | None = None,
        media_type: str = "application/json",
    ) -> None:
        length = {"content-length": str(sum(map(len, writes)))}
        super().__init__(headers=length | (headers or {}), media_type=media_type)
        self._writes = writes

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
        async for left in paced(reversed(range(len(self._writes)))):
            body = self._writes.popleft()
            await send({"type": "http.response.body", "body": body, "more_body": left > 0})


def events(payloads: Iterable[dict[str, Any]]) -> AsyncIterator[bytes]:
    """The writes that send these events: one, unless they are large."""
    return _writes(chain.from_iterable(map(_event_pieces, payloads)))


def named_events(payloads: Iterable[dict[str, Any]]) -> AsyncIterator[bytes]:
    """The same, for a protocol that repeats each event's `type` on a line of its own."""
    named = (chain([f"event: {it['type']}\n".encode()], _event_pieces(it)) for it in payloads)
    return _writes(chain.from_iterable(named))


def event(payload: dict[str, Any]) -> bytes:
    """The bytes of an event that is sure to be small."""
    return b"".join(_event_pieces(payload))


def _event_pieces(payload: dict[str, Any]) -> Iterator[bytes]:
    # Escaped to ASCII: some clients also break lines at U+0085 and U+2028.
    return chain([b"data: "], json_pieces(payload, ensure_ascii=True), [b"\n\n"])


async def _writes(pieces: Iterable[bytes]) -> AsyncIterator[bytes]:
    """The same bytes, in pieces that are worth a write and quick to copy."""
    unsent = bytearray()
    async for piece in paced(pieces):
        for start in range(0, len(piece), _WRITE_BYTES):
            unsent += piece[start : start + _WRITE_BYTES]
            if len(unsent) >= _WRITE_BYTES:
                yield bytes(unsent)
                unsent.clear()
                await asyncio.sleep(0)
    if unsent:
        yield bytes(unsent)


class EventStream(StreamingResponse):
    """A stream of server-sent events.

    It closes its source however the response ends, so a disconnect cancels the work at once.
    """

    def __init__(
        self, events: AsyncGenerator[bytes], headers: dict[str, str] | None = None
    ) -> None:
        super().__init__(
            events, media_type="text/event-stream", headers=_UNBUFFERED | (headers or {})
        )
        self._events = events

    async def stream_response(self, send: Send) -> None:
        last_sent, is_between_events = time.monotonic(), True

        async def send_and_note(message: Message) -> None:
            nonlocal last_sent, is_between_events
            last_sent = time.monotonic()
            is_between_events = message.get("body", b"\n\n").endswith(b"\n\n")
            await send(message)

        async def keep_alive() -> None:
            """Sends comments while it waits for a group: proxies cut a silent connection."""
            while True:
                due_in_s = last_sent + _KEEP_ALIVE_S - time.monotonic()
                await asyncio.sleep(due_in_s if is_between_events else _KEEP_ALIVE_S)
                if is_between_events and time.monotonic() >= last_sent + _KEEP_ALIVE_S:
                    await send_and_note(_COMMENT)

        comments = asyncio.create_task(keep_alive())
        try:
            async with aclosing(self._events):
                await super().stream_response(send_and_note)
        finally:
            comments.cancel()


def _require_within_limit(size_bytes: int, limit: int) -> None:
    if size_bytes > limit:
        raise HTTPException(413, f"the request body is over the limit of {limit} bytes")
