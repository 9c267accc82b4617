"""The models that a gateway serves, and who may call them."""

import asyncio
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass

from lockstep.deployments.background import BackgroundTasks
from lockstep.deployments.config import ServerConfig
from lockstep.deployments.frontend.context import RequestContext, loggable_id
from lockstep.deployments.frontend.errors import Failure, UnknownModelError
from lockstep.deployments.frontend.keyring import Keyring
from lockstep.deployments.frontend.keys import ForbiddenError, KeyRefusedError
from lockstep.deployments.frontend.rate_limits import RateLimits
from lockstep.deployments.frontend.request_log import report_refusal
from lockstep.deployments.frontend.served_model import ServedModel
from lockstep.deployments.frontend.tracing import TRACE_HEADERS, Tracer
from lockstep.deployments.routing.directory import Directory
from lockstep.deployments.routing.router import Router
from lockstep.engine.errors import OverloadedError, RequestError, UnavailableError
from lockstep.engine.request import Task

_LAG_PROBE_S = 0.05
_NOTABLE_LAG_S = 0.01
_USAGE_SYNC_S = 0.25


class Catalog:
    """A gateway's routers, one for each model, its keys and their rate limits."""

    config: ServerConfig

    def __init__(self, directory: Directory) -> None:
        self.routers: dict[str, Router] = {}
        self.by_name: dict[str, Router] = {}  # the same, under their aliases too
        self.tasks = BackgroundTasks()
        self.keyring = Keyring()
        self.tracer = Tracer()
        self._directory = directory
        self._starting: set[str] | None = None  # of the models that this gateway began with
        self.default = ""
        self._rate_limits = RateLimits()

    @property
    def has_started(self) -> bool:
        """Whether each model that it began with has served, slept or failed."""
        return self._starting is not None and not any(map(self._is_starting, self._starting))

    @property
    def takes_images(self) -> bool:
        versions = (router.replicas.last_version for router in self.routers.values())
        return any(version.limits.takes_images for version in versions if version)

    def configure(self, config: ServerConfig) -> None:
        """Add, reconfigure and retire routers. Those of models that stay keep their requests."""
        self.config = config
        self.keyring.configure(config)
        self.tracer.configure(config.otlp_traces_endpoint)
        self.default = config.default_model or config.models[0].name
        old, self.routers = self.routers, {}
        for model in config.models:
            router = old.pop(model.name, None) or Router(model, self._directory, self.tasks)
            router.replicas.reconfigure(model)
            self.routers[model.name] = router
        self.by_name = {name: self.routers[it.name] for it in config.models for name in it.names}
        for router in old.values():
            router.retire()
        if self._starting is None:
            self._starting = set(self.routers)
            self.tasks.start("start-up watch", self._watch_start)
            self.tasks.start("lag monitor", self._measure_lag)
            self.tasks.start("key file watch", self.keyring.watch)
            self.tasks.start("usage sync", self._sync_usage)

    @property
    def with_adapters(self) -> dict[str, Router]:
        """`by_name`, and then each adapter's base model."""
        adapters = {name: it for it in self.routers.values() for name in it.adapter_names}
        return self.by_name | adapters | self.by_name

    def router(self) -> Router:
        """The default model's."""
        return self.with_adapters.get(self.default) or next(iter(self.routers.values()))

    async def hear_of_adapters(self, name: str) -> None:
        """Only a model's groups know its adapters, so an unknown name wakes any never yet seen."""
        for router in list(self.routers.values()):
            is_unheard = router.config.enable_lora and router.replicas.last_version is None
            if is_unheard and name not in self.with_adapters:
                with suppress(UnavailableError):
                    await router.choose_version()

    @contextmanager
    def admitting(self, headers: Mapping[str, str]) -> Iterator["Caller"]:
        """Admit a call, or refuse its key. Leaving the block cancels whatever it still runs."""
        authorizations = [
            headers.get("authorization", ""),
            f"Bearer {headers.get('x-api-key', '')}",
        ]
        context = RequestContext(
            loggable_id(headers.get("x-request-id", "")),
            rate_limits=self._rate_limits,
            tracer=self.tracer,
            trace_headers={name: headers[name] for name in TRACE_HEADERS if name in headers},
        )
        caller = Caller(self, context)
        try:
            context.tenant, context.rights = self.keyring.identify(authorizations)
            with context.cleanup:
                yield caller
        except (KeyRefusedError, RequestError, OverloadedError, UnavailableError) as error:
            caller.record_refusal(Failure.of(error))
            raise

    def _is_starting(self, name: str) -> bool:
        router = self.routers.get(name)
        return bool(router and not router.is_healthy and not router.replicas.problem)

    async def _watch_start(self) -> None:
        while self._starting:
            await asyncio.sleep(_LAG_PROBE_S)
            self._starting = set(filter(self._is_starting, self._starting))

    async def _sync_usage(self) -> None:
        """Charges each key with what it has used through other gateways."""
        while True:
            await asyncio.sleep(_USAGE_SYNC_S)
            for router in self.routers.values():
                for key_name, usage in router.metrics.usage_elsewhere():
                    if rights := self.keyring.by_name.get(key_name):
                        self._rate_limits.spend(rights, usage)

    async def _measure_lag(self) -> None:
        while True:
            due = time.monotonic() + _LAG_PROBE_S
            await asyncio.sleep(_LAG_PROBE_S)
            if (lag_s := time.monotonic() - due) > _NOTABLE_LAG_S:
                for router in self.routers.values():
                    router.metrics.loop_lag_s.observe(lag_s)


@dataclass
class Caller:
    """A call whose key has been accepted. It is the only way to a model."""

    catalog: Catalog
    request_context: RequestContext
    _router: Router | None = None  # of the model that it has reached

    @property
    def by_name(self) -> dict[str, Router]:
        """The routers of the models that its key may call, under all their names and adapters'."""
        may_call, named = self.request_context.rights.may_call, self.catalog.with_adapters.items()
        return {name: it for name, it in named if may_call([name, *it.config.names])}

    @property
    def routers(self) -> list[Router]:
        return list(dict.fromkeys(self.by_name.values()))

    @property
    def default_model(self) -> str | None:
        """The one that it reaches by naming none."""
        with suppress(RequestError):
            return self._resolve(None)[0]
        return None

    def router(self, name: str | None = None) -> Router:
        """That of the model of this name. With none, the default one's, or its key's first."""
        return self._resolve(name)[1]

    async def model(self, name: str | None = None, task: Task | None = "generate") -> ServedModel:
        """The model or adapter, if it can do the `task`. Any can tokenise."""
        if name and name not in self.catalog.by_name:
            await self.catalog.hear_of_adapters(name)
        name, self._router = self._resolve(name)
        router, adapter = self._router, None
        version, limits = await router.choose_version()
        if name not in router.config.names:
            if not (digest := router.replicas.serving.adapters.get(name)):
                raise UnknownModelError(name, list(self.by_name))
            adapter = name, digest
        model = ServedModel(router, version, limits, self.request_context, adapter)
        if task:
            model.require(task)
        return model

    def _resolve(self, asked: str | None) -> tuple[str, Router]:
        name, rights = asked or self.catalog.default, self.request_context.rights
        if not (router := self.catalog.by_name.get(name) or self.catalog.with_adapters.get(name)):
            raise UnknownModelError(name, list(self.by_name))
        if rights.may_call([name, *router.config.names]):
            return name, router
        if not asked and self.by_name:
            return next(iter(self.by_name.items()))
        raise ForbiddenError(
            f"the key {rights.name} may not call {router.config.name}; "
            f"it may call {', '.join(self.by_name) or 'no model that is served'}",
            "model",
        )

    def record_refusal(self, failure: Failure) -> None:
        """Logs an error that came before any generation, and counts any 4xx.

        That is counted with the default model, if the call had reached none.
        """
        if not self.request_context.has_generated:
            report_refusal(
                self.request_context, self._router.config.name if self._router else None, failure
            )
        if failure.status >= 500:
            return
        metrics = (self._router or self.catalog.router()).metrics
        metrics.client_errors.labels(failure.status).inc()
        if failure.status == 429:
            metrics.usage.refusals.labels(self.request_context.rights.name).inc()
