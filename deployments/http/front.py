"""What Serve's proxy does for a call, where there is no proxy."""

import asyncio

from starlette.datastructures import MutableHeaders
from starlette.responses import JSONResponse, PlainTextResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from lockstep.engine.request import fresh_id

_SERVE_ROUTES: dict[str, ASGIApp] = {
    "/-/healthz": PlainTextResponse("success"),
    "/-/routes": JSONResponse({"/": "lockstep"}),
}


class Front:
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

        app = _SERVE_ROUTES.get(scope["path"], self._app)
        call = asyncio.ensure_future(app(scope, inbox.get, send_with_id))
        watcher = asyncio.create_task(watch())
        await asyncio.wait([call])
        watcher.cancel()
        if not call.cancelled():
            call.result()
