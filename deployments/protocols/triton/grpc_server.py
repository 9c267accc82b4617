"""The gateway's gRPC port.

Serve's own gRPC ingress would listen on every address, and cost a hop for each token.
"""

import asyncio

import grpc

from lockstep.deployments.config import ServerConfig
from lockstep.deployments.frontend.catalog import Catalog
from lockstep.deployments.http.bodies import MAX_BODY_BYTES
from lockstep.deployments.http.draining import can_be_drained, is_draining
from lockstep.deployments.protocols.triton.grpc_service import InferenceService
from lockstep.engine.errors import StartupError

_MAX_OPEN_CALLS = 10_000
_SHED_S = 5.0  # how long a draining gateway keeps a connection or a stream that it can do without
_OPTIONS = [
    ("grpc.so_reuseport", 1),  # the gateways on one node share the port
    ("grpc.max_receive_message_length", MAX_BODY_BYTES),
]


class GrpcPort:
    """Keeps a gRPC server listening on the configured address, and drains one that it replaces."""

    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog
        self._address: str | None = None
        self._open: tuple[grpc.aio.Server, InferenceService] | None = None
        self._draining: list[asyncio.Task[None]] = []
        self._shedding: asyncio.Task[None] | None = None
        self._grace_s = 0.0

    async def configure(self, config: ServerConfig) -> None:
        """Open, move or close the port. Calls on one that is given up run to their end."""
        self._grace_s = max(model.drain_timeout for model in config.models)
        address = config.address(config.grpc_port) if config.grpc_port else None
        if address != self._address:
            opened = await self._listen(address) if address else None
            self._start_draining()
            self._address, self._open = address, opened
            if opened and can_be_drained():
                self._shedding = asyncio.create_task(_shed_streams(opened[1]))

    async def close(self) -> None:
        self._start_draining()
        await asyncio.gather(*self._draining)

    async def _listen(self, address: str) -> tuple[grpc.aio.Server, InferenceService]:
        service = InferenceService(self._catalog)
        # A live server can ask a client to reconnect only by age. Calls under way run to their end.
        ageing = [("grpc.max_connection_age_ms", int(_SHED_S * 1000))] if can_be_drained() else []
        server = grpc.aio.server(
            handlers=[service.handler()],
            options=_OPTIONS + ageing,
            maximum_concurrent_rpcs=_MAX_OPEN_CALLS,
        )
        try:
            server.add_insecure_port(address)
        except RuntimeError as error:
            raise StartupError(f"cannot listen for gRPC on {address}") from error
        await server.start()
        return server, service

    def _start_draining(self) -> None:
        if self._shedding:
            self._shedding.cancel()
        if self._open:
            (server, service), self._open = self._open, None
            self._draining.append(asyncio.create_task(server.stop(self._grace_s)))
            service.stop_reading()


async def _shed_streams(service: InferenceService) -> None:
    """While the gateway drains, its streams end once they have answered what they have read."""
    while True:
        await asyncio.sleep(_SHED_S)
        if is_draining():
            service.stop_reading()
