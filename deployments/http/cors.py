"""Lets the pages of the sites that an operator lists call the server from a browser."""

from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Receive, Scope, Send

from lockstep.deployments.frontend.catalog import Catalog
from lockstep.deployments.http.notices import (
    IGNORED_HEADER,
    UNENFORCED_HEADER,
    WEIGHT_VERSION_HEADER,
)


class Cors:
    """Middleware that follows `allowed_origins`, which may change while the server runs."""

    def __init__(self, app: ASGIApp, catalog: Catalog) -> None:
        self._app = self._wrapped = app
        self._catalog = catalog
        self._origins: list[str] = []

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http" and self._origins != self._catalog.config.allowed_origins:
            self._origins = self._catalog.config.allowed_origins
            self._wrapped = CORSMiddleware(
                self._app,
                allow_origins=self._origins,
                allow_methods=["GET", "POST", "PUT", "DELETE"],
                allow_headers=["*"],
                expose_headers=[
                    "retry-after",
                    "x-request-id",
                    IGNORED_HEADER,
                    UNENFORCED_HEADER,
                    WEIGHT_VERSION_HEADER,
                ],
            )
        await (self._wrapped if self._origins else self._app)(scope, receive, send)
