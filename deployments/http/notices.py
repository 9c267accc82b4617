"""Response headers that name what a call asked for and did not get, and the weights it got."""

from collections.abc import Sequence
from contextvars import ContextVar
from urllib.parse import quote

from starlette.datastructures import MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from lockstep.engine.errors import RequestError

IGNORED_HEADER = "x-lockstep-ignored"
UNENFORCED_HEADER = "x-lockstep-unenforced"
WEIGHT_VERSION_HEADER = "x-lockstep-weight-version"
MAX_IGNORED = 64
_MAX_HEADER_CHARACTERS = 2000  # nginx takes 4 KiB for all of a response's headers

_ignored: ContextVar[dict[str, None]] = ContextVar("ignored")


def note_ignored(name: str) -> None:
    """Have the response to the call in hand name a field that had no effect."""
    names = _ignored.get({})
    names[name[:80]] = None
    if len(names) > MAX_IGNORED:
        raise RequestError(f"{name[:80]}: over {MAX_IGNORED} fields are unknown", name[:80])


def unenforced_header(paths: Sequence[str]) -> dict[str, str]:
    return {UNENFORCED_HEADER: _listing(paths)} if paths else {}


class Notices:
    """Middleware that sends what `note_ignored` has been told, and any weight version."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        names: dict[str, None] = {}

        async def send_with_names(message: Message) -> None:
            if names and message["type"] == "http.response.start":
                MutableHeaders(scope=message)[IGNORED_HEADER] = _listing(
                    list(names), _MAX_HEADER_CHARACTERS // 2
                )
            caller = scope.get("caller") if message["type"] == "http.response.start" else None
            if version := caller and caller.request_context.weight_version:
                MutableHeaders(scope=message)[WEIGHT_VERSION_HEADER] = version
            await send(message)

        _ignored.set(names)
        await self._app(scope, receive, send_with_names)


def _listing(paths: Sequence[str], room: int = _MAX_HEADER_CHARACTERS) -> str:
    """A header's value: as many paths as fit, percent-encoded, and then a count of the rest."""
    listed: list[str] = []
    room -= len(f", {len(paths)} more")
    for path in paths:
        entry = quote(path, safe="#/$")
        if (room := room - len(entry) - len(", ")) < 0:
            return ", ".join([*listed, f"{len(paths) - len(listed)} more"])
        listed.append(entry)
    return ", ".join(listed)
