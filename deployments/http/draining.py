"""While a file exists, a gateway still serves, but asks its callers to go elsewhere."""

import os
from pathlib import Path

from starlette.requests import Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from lockstep.deployments.http.errors import respond_with_error
from lockstep.engine.errors import UnavailableError

DRAIN_VARIABLE = "LOCKSTEP_DRAIN_FILE"

_PROBES = ("/health", "/ping", "/ready", "/v2/health/ready")


def can_be_drained() -> bool:
    return bool(os.environ.get(DRAIN_VARIABLE))


def is_draining() -> bool:
    return can_be_drained() and Path(os.environ[DRAIN_VARIABLE]).exists()


class Draining:
    """Middleware that fails the probes, and closes each connection after its reply.

    A balancer stops sending new connections, but only we can end those that clients keep.
    """

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or not is_draining():
            await self._app(scope, receive, send)
            return

        async def send_and_close(message: Message) -> None:
            if message["type"] == "http.response.start":
                message["headers"] = [*message.get("headers", ()), (b"connection", b"close")]
            await send(message)

        answer = self._app
        if scope["path"] in _PROBES:
            error = UnavailableError("this gateway is draining")
            answer = await respond_with_error(Request(scope), error)
        await answer(scope, receive, send_and_close)
