"""The models that a gateway serves, and who may call them."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from lockstep.deployments.config import ServerConfig
from lockstep.deployments.errors import UnknownModelError
from lockstep.deployments.keys import digests_from_environment, tenant_of
from lockstep.deployments.routing.router import Router
from lockstep.deployments.served_model import ServedModel
from lockstep.deployments.visit import Visit, loggable_id


class Catalog:
    def __init__(self) -> None:
        self.routers: dict[str, Router] = {}
        self._default = ""
        self._key_digests: list[str] = []

    def configure(self, config: ServerConfig) -> None:
        """Models that stay are not disturbed."""
        self._key_digests = config.api_key_sha256 + digests_from_environment()
        self._default = config.default_model or config.models[0].name
        old, self.routers = self.routers, {}
        for model in config.models:
            self.routers[model.name] = old.pop(model.name) if model.name in old else Router(model)
            self.routers[model.name].reconfigure(model)
        for router in old.values():
            router.retire()

    def router(self, name: str | None = None) -> Router:
        if (name := name or self._default) not in self.routers:
            raise UnknownModelError(name, list(self.routers))
        return self.routers[name]

    @contextmanager
    def admitting(self, authorization: str, request_id: str) -> Iterator["Caller"]:
        """The only way to a model. Refuses a wrong key, and on leaving cancels what still runs."""
        visit = Visit(loggable_id(request_id), tenant_of(authorization, self._key_digests))
        with visit.on_leaving:
            yield Caller(self, visit)


@dataclass(frozen=True)
class Caller:
    catalog: Catalog
    visit: Visit

    async def model(self, name: str | None = None) -> ServedModel:
        """With no name, the default model."""
        router = self.catalog.router(name)
        return ServedModel(router, *await router.edition(), self.visit)
