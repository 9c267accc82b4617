"""Runs an application on a socket that is bound already."""

import asyncio
import logging
import socket

import uvicorn
from starlette.types import ASGIApp

from lockstep.deployments.own_port.front import Front
from lockstep.deployments.slow_readers import MAX_STALL_S, give_up_on_stalls
from lockstep.engine.errors import StartupError

_KEEP_ALIVE_S = 90  # as Serve's proxy has it: longer than a load balancer keeps an idle connection


def serve_on(
    listener: socket.socket, app: ASGIApp, max_stall_s: float = MAX_STALL_S
) -> "asyncio.Task[None]":
    """A slow reader holds its call up in `send`, so what it has not read never piles up."""
    give_up_on_stalls(listener, max_stall_s)  # each connection inherits this
    try:
        listener.listen()
    except OSError as error:
        host, port, *_ = listener.getsockname()
        raise StartupError(f"cannot listen on port {port} of {host}: {error.strerror}") from error
    logging.getLogger("uvicorn.error").setLevel(logging.CRITICAL)
    config = uvicorn.Config(
        Front(app),
        lifespan="off",
        ws="none",
        access_log=False,
        log_config=None,
        timeout_keep_alive=_KEEP_ALIVE_S,
    )
    return asyncio.create_task(uvicorn.Server(config).serve([listener]))
