"""A connection that carries messages. A call through Ray costs ten times the CPU.

Each end first shows its half of a key that reached it through Ray.
"""

import asyncio
import secrets
from contextlib import suppress

from lockstep.cluster.rpc.codec import decode, encode
from lockstep.cluster.rpc.messages import Message
from lockstep.engine.distributed.channel import Endpoint

_HALF_KEY_BYTES = 32
_LENGTH_BYTES = 8


class Connection:
    """Length-prefixed messages over TCP. Methods raise `OSError` once the other end has gone."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader = reader
        self._writer = writer

    @classmethod
    async def connect(cls, endpoint: Endpoint) -> "Connection":
        connection = cls(*await asyncio.open_connection(endpoint.host, endpoint.port))
        try:
            connection._writer.write(endpoint.key[:_HALF_KEY_BYTES])
            await connection._require(endpoint.key[_HALF_KEY_BYTES:])
        except BaseException:
            connection.close()
            raise
        return connection

    def write(self, message: Message) -> None:
        """Hand `message` to the socket, if it is still open, and do not wait."""
        if not self._writer.is_closing():
            content = encode(message)
            self._writer.write(len(content).to_bytes(_LENGTH_BYTES) + content)

    async def send(self, message: Message) -> None:
        if self._writer.is_closing():
            raise ConnectionError("the connection has closed")
        self.write(message)
        await self._writer.drain()

    async def receive(self) -> Message:
        size = int.from_bytes(await self._read(_LENGTH_BYTES))
        message: Message = decode(await self._read(size))
        return message

    def close(self) -> None:
        self._writer.transport.abort()

    async def _require(self, half_key: bytes) -> None:
        if not secrets.compare_digest(await self._read(len(half_key)), half_key):
            raise ConnectionError("the other end does not have the key")

    async def _read(self, size: int) -> bytes:
        try:
            return await self._reader.readexactly(size)
        except asyncio.IncompleteReadError:
            raise ConnectionError("the other end has closed the connection") from None


class Listener:
    """Accepts one authenticated connection, then closes."""

    endpoint: Endpoint

    def __init__(self, timeout_s: float) -> None:
        self._timeout_s = timeout_s
        self._accepted: asyncio.Future[Connection] = asyncio.Future()

    async def open(self, host: str) -> None:
        self._server = await asyncio.start_server(self._authenticate, host, 0)
        port = self._server.sockets[0].getsockname()[1]
        self.endpoint = Endpoint(host, port, secrets.token_bytes(2 * _HALF_KEY_BYTES))

    async def accept(self) -> Connection:
        try:
            return await asyncio.wait_for(self._accepted, self._timeout_s)
        finally:
            self._server.close()

    async def _authenticate(
        self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
    ) -> None:
        connection = Connection(reader, writer)
        with suppress(OSError, asyncio.InvalidStateError):  # a stranger, or too late
            async with asyncio.timeout(self._timeout_s):
                await connection._require(self.endpoint.key[:_HALF_KEY_BYTES])
            self._accepted.set_result(connection)
            writer.write(self.endpoint.key[_HALF_KEY_BYTES:])
            return
        connection.close()
