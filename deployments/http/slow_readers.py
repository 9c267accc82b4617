"""Runs inside Serve's proxy, which would otherwise keep all that a client leaves unread."""

import asyncio
import math
import socket
from contextlib import suppress

from starlette.middleware import Middleware
from starlette.types import ASGIApp, Message, Receive, Scope, Send

MAX_UNREAD_BYTES = 32 * 2**20
MAX_STALL_S = 60.0

_PIECE_BYTES = 2**18  # what a socket has been given cannot be taken back


def middleware() -> list[Middleware]:
    """Serve calls the function that $RAY_SERVE_HTTP_PROXY_CALLBACK_IMPORT_PATH names."""
    return [Middleware(DropSlowReaders, MAX_UNREAD_BYTES, MAX_STALL_S)]


class DropSlowReaders:
    def __init__(self, app: ASGIApp, max_unread_bytes: int, max_stall_s: float) -> None:
        self._app = app
        self._limits = max_unread_bytes, max_stall_s

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        # ASGI shows no socket, but `receive` is a method of the uvicorn object that holds it.
        if transport := getattr(getattr(receive, "__self__", None), "transport", None):
            give_up_on_stalls(transport.get_extra_info("socket"), self._limits[1])
        client = _Client(receive, send, *self._limits)
        try:
            await self._app(scope, client.receive, client.send)
        finally:
            await client.flush()


def give_up_on_stalls(connection: socket.socket, max_stall_s: float) -> None:
    """Uvicorn closes a socket only once all is written, so the kernel must give up for it."""
    with suppress(AttributeError, OSError):  # it has closed already
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, int(1000 * max_stall_s))


class _Client:
    """One that is too far behind looks to the application as if it had hung up."""

    def __init__(
        self, receive: Receive, send: Send, max_unread_bytes: int, max_stall_s: float
    ) -> None:
        self._receive = receive
        self._room_bytes: float = max_unread_bytes
        self._unread: asyncio.Queue[Message | None] = asyncio.Queue()
        self._writer = asyncio.create_task(self._write(send, max_stall_s))

    async def receive(self) -> Message:
        message = asyncio.ensure_future(self._receive())
        try:
            await asyncio.wait([message, self._writer], return_when=asyncio.FIRST_COMPLETED)
            return message.result() if message.done() else {"type": "http.disconnect"}
        finally:
            message.cancel()

    async def send(self, message: Message) -> None:
        if b"content-length" in dict(message.get("headers", ())):
            self._room_bytes = math.inf  # it is whole already, and within a limit of its own
        if self._room_bytes < 0:
            self._writer.cancel()
        if self._writer.done() or self._writer.cancelling():
            return
        body = message.get("body", b"")
        self._room_bytes -= len(body)
        starts = range(0, len(body), _PIECE_BYTES)
        for start in starts[:-1]:
            piece = {"body": body[start : start + _PIECE_BYTES], "more_body": True}
            self._unread.put_nowait({**message, **piece})
        self._unread.put_nowait({**message, "body": body[starts[-1] :]} if body else message)

    async def flush(self) -> None:
        self._unread.put_nowait(None)
        await asyncio.wait([self._writer])

    async def _write(self, send: Send, max_stall_s: float) -> None:
        with suppress(TimeoutError):
            while message := await self._unread.get():
                async with asyncio.timeout(max_stall_s):
                    await send(message)
                self._room_bytes += len(message.get("body", b""))
