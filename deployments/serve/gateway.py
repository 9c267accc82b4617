"""The deployment that holds clients' sockets and speaks the protocols."""

import asyncio
from typing import Any

from starlette.applications import Starlette
from starlette.middleware import Middleware
from starlette.routing import Route

from lockstep.deployments.config import ServerConfig
from lockstep.deployments.console.routes import console_routes
from lockstep.deployments.frontend.catalog import Catalog
from lockstep.deployments.http.access import Access
from lockstep.deployments.http.draining import Draining
from lockstep.deployments.http.errors import ERROR_HANDLERS
from lockstep.deployments.http.hangups import HangUps
from lockstep.deployments.http.lending import borrow
from lockstep.deployments.http.server import HttpPort
from lockstep.deployments.monitoring.status import status_routes
from lockstep.deployments.pacing import tune_interpreter
from lockstep.deployments.protocols.openai.routes import openai_routes
from lockstep.deployments.protocols.openapi import openapi_routes
from lockstep.deployments.protocols.triton.grpc_server import GrpcPort
from lockstep.deployments.protocols.triton.routes import triton_routes
from lockstep.deployments.protocols.yuan import yuan_routes
from lockstep.deployments.serve.directory import ServeDirectory
from lockstep.deployments.serve.gateway_watchdog import GatewayWatchdog
from lockstep.deployments.serve.readiness import until_able_to_serve
from lockstep.engine.logs import log_to_stderr

_ROUTES = (openai_routes, triton_routes, yuan_routes, status_routes, openapi_routes)


def all_routes(catalog: Catalog) -> list[Route]:
    return [route for routes in _ROUTES for route in routes(catalog)] + console_routes()


class Gateway:
    """Requests go straight to each group's leader.

    A stream through a Serve handle would cost more CPU for each token than a small model does.
    """

    def __init__(self, port_lender: str | None = None) -> None:
        """With no `port_lender`, HTTP comes through Serve's proxy."""
        log_to_stderr()
        tune_interpreter()
        self._port_lender = port_lender
        self._http: HttpPort | None = None
        self._watchdog: GatewayWatchdog | None = None
        self._catalog = Catalog(ServeDirectory())
        self._grpc = GrpcPort(self._catalog)

    async def reconfigure(self, user_config: dict[str, Any]) -> None:
        """Serve calls this before the first request, and whenever the settings change."""
        config = ServerConfig.model_validate(user_config)
        self._catalog.configure(config)
        await self._grpc.configure(config)
        if self._port_lender and not self._http:
            self._http = HttpPort(borrow(self._port_lender), self.__serve_build_asgi_app__())
        timeout_s = max(model.watchdog_timeout for model in config.models)
        if self._watchdog:
            self._watchdog.timeout_s = timeout_s
        else:  # this is the first call, and Serve reports the gateway as running when it returns
            await until_able_to_serve(self._catalog.routers.values())
            self._watchdog = GatewayWatchdog(timeout_s)

    async def check_health(self) -> None:
        if self._http:
            self._http.require_open()

    async def __del__(self) -> None:
        """Serve awaits this once its own calls have ended, for the rest of the drain timeout."""
        await asyncio.gather(*(port.close() for port in (self._http, self._grpc) if port))

    def __serve_build_asgi_app__(self) -> Starlette:
        return Starlette(
            routes=all_routes(self._catalog),
            middleware=[
                Middleware(HangUps),
                Middleware(Draining),
                Middleware(Access, self._catalog),
            ],
            exception_handlers=ERROR_HANDLERS,
        )
