"""A gateway's HTTP server: uvicorn, on a port that it shares with the node's other gateways."""

import asyncio
import logging
import socket

import uvicorn
from starlette.datastructures import MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from lockstep.deployments.http.shared_port import SharedPort
from lockstep.engine.errors import UnavailableError
from lockstep.engine.request import fresh_id

KEEP_ALIVE_S = 90  # longer than a load balancer keeps an idle connection

_MAX_STALL_S = 60.0
_MAX_HEAD_BYTES = 2**20  # of the request line and the headers
_LAME_DUCK_S = 1  # for calls that are on their way when the server is closed


class HttpServer:
    """Serves an application from the running event loop, until it is closed.

    A slow reader holds its call up in `send`, and then gets what it missed in one piece. One that
    reads nothing for `max_stall_s` is dropped.
    """

    def __init__(self, port: SharedPort, app: ASGIApp, max_stall_s: float = _MAX_STALL_S) -> None:
        self._port = port
        # Uvicorn closes a socket only once all is written, so the kernel must give up for it.
        # Each connection inherits this.
        port.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, int(1000 * max_stall_s))
        port.listen()
        logging.getLogger("uvicorn.error").setLevel(logging.CRITICAL)
        config = uvicorn.Config(
            _RequestScope(app),
            http="h11",  # httptools drops the body of a call that offers HTTP/2, as Java's do
            h11_max_incomplete_event_size=_MAX_HEAD_BYTES,
            ws="none",
            lifespan="off",
            access_log=False,
            log_config=None,
            timeout_keep_alive=KEEP_ALIVE_S,
            timeout_lame_duck=_LAME_DUCK_S,
        )
        self._server = _Uvicorn(config)
        self._serving = asyncio.create_task(self._server.serve([port.socket.dup()]))

    def require_open(self) -> None:
        if self._serving.done():
            raise UnavailableError("the HTTP server has stopped") from self._serving.exception()

    async def close(self) -> None:
        """Leave new connections to the port's other holders, and finish the calls in hand."""
        self._port.close()
        self._server.should_exit = True
        await asyncio.wait([self._serving])


class _Uvicorn(uvicorn.Server):
    """Stops accepting before its lame duck, so that no connection is too new to be heard."""

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        for server in self.servers:
            server.close()
        await super().shutdown(sockets)


class _RequestScope:
    """Gives each call an id, and cancels it if its client hangs up."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = MutableHeaders(scope=scope)
        request_id = headers["x-request-id"] = headers.get("x-request-id") or fresh_id()
        inbox: asyncio.Queue[Message] = asyncio.Queue(1)
        is_answered = False

        async def send_with_id(message: Message) -> None:
            nonlocal is_answered
            if message["type"] == "http.response.start":
                id_header = b"x-request-id", request_id.encode("latin-1")
                message["headers"] = [*message["headers"], id_header]
            else:
                is_answered = not message.get("more_body")
            await send(message)

        async def watch() -> None:
            while (message := await receive())["type"] != "http.disconnect":
                await inbox.put(message)
            if not is_answered:  # a whole answer also ends in a "disconnect"
                call.cancel()

        call = asyncio.ensure_future(self._app(scope, inbox.get, send_with_id))
        watcher = asyncio.create_task(watch())
        await asyncio.wait([call])
        watcher.cancel()
        if not call.cancelled():
            call.result()
