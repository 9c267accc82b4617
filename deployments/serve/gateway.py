"""The deployment that holds clients' sockets and speaks the protocols."""

import asyncio
import logging
from typing import Any

import ray
from starlette.applications import Starlette
from starlette.middleware import Middleware
from starlette.routing import Route

from lockstep.cluster.ray_internals import RayStorage, proxy_address
from lockstep.deployments.config import GatewayConfig, ServerConfig
from lockstep.deployments.console.routes import console_routes
from lockstep.deployments.frontend.catalog import Catalog
from lockstep.deployments.http.access import Access
from lockstep.deployments.http.cors import Cors
from lockstep.deployments.http.draining import Draining
from lockstep.deployments.http.errors import ERROR_HANDLERS
from lockstep.deployments.http.notices import Notices
from lockstep.deployments.http.server import HttpServer
from lockstep.deployments.http.shared_port import SharedPort
from lockstep.deployments.monitoring.status import status_routes
from lockstep.deployments.pacing import tune_interpreter
from lockstep.deployments.protocols.admin import admin_routes
from lockstep.deployments.protocols.anthropic.routes import anthropic_routes
from lockstep.deployments.protocols.openai.routes import openai_routes
from lockstep.deployments.protocols.openapi import openapi_routes
from lockstep.deployments.protocols.pooling import pooling_routes
from lockstep.deployments.protocols.responses.routes import responses_routes
from lockstep.deployments.protocols.responses.store import ResponseStore
from lockstep.deployments.protocols.triton.grpc_server import GrpcPort
from lockstep.deployments.protocols.triton.routes import triton_routes
from lockstep.deployments.protocols.yuan import yuan_routes
from lockstep.deployments.serve.directory import ServeDirectory
from lockstep.deployments.serve.gateway_watchdog import GatewayWatchdog
from lockstep.deployments.serve.readiness import until_able_to_serve
from lockstep.engine.logs import configure_logs, log_to_stderr

logger = logging.getLogger(__name__)

_STARTING_SILENCE_S = 60  # reading a tokenizer holds the interpreter, and Serve would wait for ever


def all_routes(catalog: Catalog, responses: ResponseStore) -> list[Route]:
    return [
        *openai_routes(),
        *anthropic_routes(),
        *pooling_routes(),
        *triton_routes(catalog),
        *yuan_routes(),
        *admin_routes(catalog),
        *status_routes(catalog),
        *openapi_routes(),
        *responses_routes(responses),
        *console_routes(),
    ]


def share_port(config: GatewayConfig) -> SharedPort:
    """The HTTP port, held with this machine's other processes of the connected Ray cluster."""
    return SharedPort(config.host, config.port, ray.get_runtime_context().get_session_name())


class Gateway:
    """Takes HTTP and gRPC on ports of its own, and sends requests straight to each group's leader.

    A stream through Serve's proxy and a handle would cost more CPU for each token than a small
    model does.
    """

    def __init__(self, *_: object) -> None:
        """Takes the application's other deployments, which Serve finds only among arguments."""
        log_to_stderr()
        tune_interpreter()
        self._http: HttpServer | None = None
        self._watchdog: GatewayWatchdog | None = None
        self._catalog = Catalog(ServeDirectory())
        self._grpc = GrpcPort(self._catalog)
        self._responses = ResponseStore(RayStorage())
        self._app = Starlette(
            routes=all_routes(self._catalog, self._responses),
            middleware=[
                Middleware(Draining),
                Middleware(Cors, self._catalog),
                Middleware(Access, self._catalog),
                Middleware(Notices),
            ],
            exception_handlers=ERROR_HANDLERS,
        )

    async def reconfigure(self, user_config: dict[str, Any]) -> None:
        """Applies the settings. Serve calls this at the start, and whenever they change."""
        config = ServerConfig.model_validate(user_config)
        configure_logs(config.log_level, config.log_format)
        self._catalog.configure(config)
        self._responses.lifetime_s = config.response_lifetime
        await self._grpc.configure(config)
        timeout_s = max(model.watchdog_timeout for model in config.models)
        if not self._watchdog:
            self._watchdog = GatewayWatchdog(max(timeout_s, _STARTING_SILENCE_S), config.log_format)
            await self._start(config)
            self._catalog.tasks.start("response sweeper", self._responses.keep_sweeping)
        self._watchdog.timeout_s = timeout_s

    async def check_health(self) -> None:
        if self._http:
            self._http.require_open()

    async def __del__(self) -> None:
        """Finishes the calls in hand. Serve awaits this, for up to the drain timeout."""
        await asyncio.gather(*(each.close() for each in (self._http, self._grpc) if each))
        await asyncio.to_thread(self._catalog.tracer.close)

    def __serve_build_asgi_app__(self) -> Starlette:
        """The routes, for a Serve whose proxy has the port: it cannot be made to give it up."""
        return self._app

    async def _start(self, config: ServerConfig) -> None:
        """Opens the HTTP port. Once this returns, Serve may stop an old gateway."""
        port = await asyncio.to_thread(_port_unless_proxied, config)
        if port and not port.is_listening:  # no other gateway is there to answer meanwhile
            self._http = HttpServer(port, self._app)
        await until_able_to_serve(self._catalog.routers.values())
        if port and not self._http:
            self._http = HttpServer(port, self._app)


def _port_unless_proxied(config: GatewayConfig) -> SharedPort | None:
    if (proxy := proxy_address()) and proxy[1] == config.port:
        logger.warning(
            "Serve's proxy has port %d, so calls pass through it, which is slower. To be rid of "
            "it, run `serve shutdown`, and deploy again with `proxy_location: Disabled`",
            config.port,
        )
        return None
    return share_port(config)
