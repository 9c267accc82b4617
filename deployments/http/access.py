"""Stands before every HTTP route, so that a new one needs a key without anyone remembering to."""

from contextlib import ExitStack

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.types import ASGIApp, Receive, Scope, Send

from lockstep.deployments.console.routes import CONSOLE_FILES
from lockstep.deployments.frontend.catalog import Caller, Catalog
from lockstep.deployments.frontend.keys import KeyRefusedError
from lockstep.deployments.http.errors import respond_with_error
from lockstep.deployments.http.origins import refuse_other_sites

OPEN_PATHS = ("/health", "/ping", "/ready", "/v2/health/live", "/v2/health/ready", *CONSOLE_FILES)


class Access:
    """Middleware that admits a call by its key, or with none, by the site that it is from."""

    def __init__(self, app: ASGIApp, catalog: Catalog) -> None:
        self._app = app
        self._catalog = catalog

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        answer = self._app
        with ExitStack() as stack:
            if scope["type"] == "http" and scope["path"] not in OPEN_PATHS:
                request = Request(scope)
                try:
                    scope["caller"] = stack.enter_context(self._catalog.admitting(request.headers))
                    if not caller_of(request).request_context.tenant:  # the server has no key
                        refuse_other_sites(request.headers, self._catalog.config)
                except (KeyRefusedError, HTTPException) as error:
                    answer = await respond_with_error(request, error)
            await answer(scope, receive, send)


def caller_of(request: Request) -> Caller:
    caller: Caller = request.scope["caller"]
    return caller
