"""Runs an application on a socket that is bound already."""

import asyncio
import logging
import socket

import uvicorn
from starlette.types import ASGIApp

from lockstep.deployments.http.front import Front
from lockstep.deployments.http.slow_readers import MAX_STALL_S, give_up_on_stalls
from lockstep.engine.errors import StartupError, UnavailableError

_MAX_HEAD_BYTES = 2**20  # of the request line and the headers
_KEEP_ALIVE_S = 90  # as Serve's proxy has it: longer than a load balancer keeps an idle connection


class HttpPort:
    """A slow reader holds its call up in `send`, and then gets what it missed in one piece."""

    def __init__(
        self, listener: socket.socket, app: ASGIApp, max_stall_s: float = MAX_STALL_S
    ) -> None:
        give_up_on_stalls(listener, max_stall_s)  # each connection inherits this
        try:
            listener.listen()
        except OSError as error:
            host, port, *_ = listener.getsockname()
            raise StartupError(
                f"cannot listen on port {port} of {host}: {error.strerror}"
            ) from error
        logging.getLogger("uvicorn.error").setLevel(logging.CRITICAL)
        config = uvicorn.Config(
            Front(app),
            http="h11",  # httptools drops the body of a call that offers HTTP/2, as Java's do
            h11_max_incomplete_event_size=_MAX_HEAD_BYTES,
            ws="none",
            lifespan="off",
            access_log=False,
            log_config=None,
            timeout_keep_alive=_KEEP_ALIVE_S,
        )
        self._server = uvicorn.Server(config)
        self._serving = asyncio.create_task(self._server.serve([listener]))

    def require_open(self) -> None:
        if self._serving.done():
            raise UnavailableError("the HTTP server has stopped") from self._serving.exception()

    async def close(self) -> None:
        """Take no more calls, and finish those in hand."""
        self._server.should_exit = True
        await asyncio.wait([self._serving])
