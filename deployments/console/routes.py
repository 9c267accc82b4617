"""Serves the console's files. They hold nothing of the server's, so they need no key."""

from functools import partial
from pathlib import Path

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

_MEDIA_TYPES = {
    ".html": "text/html",
    ".css": "text/css",
    ".js": "text/javascript",
    ".svg": "image/svg+xml",
}
_POLICY = [
    "default-src 'none'",
    *(f"{kind}-src 'self'" for kind in ("script", "style", "connect")),
    "img-src 'self' data:",
    *(f"{target} 'none'" for target in ("base-uri", "form-action", "frame-ancestors")),
    "require-trusted-types-for 'script'",  # no string can become markup
]
_HEADERS = {
    "content-security-policy": "; ".join(_POLICY),
    "x-content-type-options": "nosniff",
    "referrer-policy": "no-referrer",
    "cache-control": "no-cache",
}

CONSOLE_FILES = {
    "/" if file.name == "index.html" else f"/console/{file.name}": file
    for file in Path(__file__).with_name("static").iterdir()
    if file.suffix in _MEDIA_TYPES
}


def console_routes() -> list[Route]:
    async def send(content: bytes, media_type: str, request: Request) -> Response:
        return Response(content, headers=_HEADERS, media_type=media_type)

    return [
        Route(
            path,
            partial(send, file.read_bytes(), _MEDIA_TYPES[file.suffix]),
            include_in_schema=False,
        )
        for path, file in CONSOLE_FILES.items()
    ]
