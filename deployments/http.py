"""Reading bounded bodies, and writing event streams."""

import asyncio
import codecs
import time
import zlib
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any, TypeVar

from pydantic import BaseModel
from pydantic_core import to_json
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import StreamingResponse
from starlette.types import Message, Send

from lockstep.deployments.errors import naming_the_field
from lockstep.engine.errors import RequestError

MAX_BODY_BYTES = 8 * 2**20

_GZIP_OR_DEFLATE = zlib.MAX_WBITS | 32
_KEEP_ALIVE_S = 10
_COMMENT = {"type": "http.response.body", "body": b": waiting\n\n", "more_body": True}
_UNBUFFERED = {"cache-control": "no-cache", "x-accel-buffering": "no"}

Body = TypeVar("Body", bound=BaseModel)


async def read_body(request: Request, schema: type[Body]) -> Body:
    return parse_body(await read_bytes(request), schema)


def parse_body(content: bytes, schema: type[Body]) -> Body:
    with naming_the_field():
        return schema.model_validate_json(content.removeprefix(codecs.BOM_UTF8))


async def read_bytes(request: Request) -> bytes:
    """The limit holds both as the body is sent and once it is decompressed."""
    _require_within_limit(int(request.headers.get("content-length", 0)))
    body = bytearray()
    async for piece in request.stream():
        body += piece
        _require_within_limit(len(body))

    encoding = request.headers.get("content-encoding", "identity").lower()
    if encoding == "identity":
        return bytes(body)
    if encoding not in ("gzip", "deflate"):
        raise HTTPException(415, "Content-Encoding must be gzip or deflate")
    inflater = zlib.decompressobj(_GZIP_OR_DEFLATE)
    try:
        content = inflater.decompress(body, MAX_BODY_BYTES + 1)
    except zlib.error as error:
        raise RequestError(f"the request body is not valid {encoding}: {error}") from error
    _require_within_limit(len(content))
    if not inflater.eof or inflater.unused_data:
        raise RequestError(f"the request body is not one whole {encoding} stream")
    return content


def event(payload: dict[str, Any]) -> bytes:
    # Escaped to ASCII: some clients also break lines at U+0085 and U+2028.
    return b"data: " + to_json(payload, ensure_ascii=True) + b"\n\n"


class EventStream(StreamingResponse):
    """Closes its source however the response ends, so a disconnect cancels the work at once."""

    def __init__(
        self, events: AsyncGenerator[bytes], headers: dict[str, str] | None = None
    ) -> None:
        super().__init__(
            events, media_type="text/event-stream", headers=_UNBUFFERED | (headers or {})
        )
        self._events = events

    async def stream_response(self, send: Send) -> None:
        last_sent = time.monotonic()

        async def send_and_note(message: Message) -> None:
            nonlocal last_sent
            last_sent = time.monotonic()
            await send(message)

        async def keep_alive() -> None:
            """Proxies cut a connection that is silent, as one is while it waits for a group."""
            while True:
                await asyncio.sleep(last_sent + _KEEP_ALIVE_S - time.monotonic())
                if time.monotonic() >= last_sent + _KEEP_ALIVE_S:
                    await send_and_note(_COMMENT)

        comments = asyncio.create_task(keep_alive())
        try:
            async with aclosing(self._events):
                await super().stream_response(send_and_note)
        finally:
            comments.cancel()


def _require_within_limit(size_bytes: int) -> None:
    if size_bytes > MAX_BODY_BYTES:
        raise HTTPException(413, f"the request body is over the limit of {MAX_BODY_BYTES} bytes")
