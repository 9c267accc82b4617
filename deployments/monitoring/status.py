"""The routes that operators and load balancers read."""

import asyncio
from collections.abc import Iterator
from dataclasses import asdict
from importlib import metadata
from operator import itemgetter
from typing import Any

from prometheus_client.exposition import CONTENT_TYPE_PLAIN_0_0_4
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from lockstep.cluster.rpc.link import GroupLink
from lockstep.cluster.rpc.messages import PREFILL_PREFIX
from lockstep.deployments.frontend.catalog import Catalog
from lockstep.deployments.frontend.errors import UnknownModelError
from lockstep.deployments.http.access import caller_of
from lockstep.deployments.monitoring.prometheus import exposition
from lockstep.deployments.routing.router import Router
from lockstep.engine.errors import UnavailableError


def status_routes(catalog: Catalog) -> list[Route]:
    """Probes, status and metrics. Probes need no key, so name no model that the caller did not."""

    async def health(request: Request) -> Response:
        """Passes if any model is healthy: one must not take the rest out of a load balancer."""
        if broken := catalog.tasks.broken:
            raise UnavailableError(f"this gateway's {broken[0]} keeps failing: its log says why")
        if catalog.keyring.lacks_file:
            raise UnavailableError("this gateway cannot read its file of keys: its log says why")
        healthy = [router.is_healthy for router in catalog.routers.values()]
        enough = all if request.query_params.get("all", "").lower() == "true" else any
        if not (catalog.has_started and enough(healthy)):
            raise UnavailableError("a model has no replica ready: /cluster says which")
        notes = {"restarted_tasks": catalog.tasks.restarts, "stale_keys": catalog.keyring.is_stale}
        status = "ok" if all(healthy) else "degraded"
        return JSONResponse({"status": status} | {name: it for name, it in notes.items() if it})

    async def ready(request: Request) -> Response:
        names = request.query_params.getlist("model") or list(catalog.routers)
        if unknown := [name for name in names if name not in catalog.by_name]:
            raise UnknownModelError(unknown[0])
        if not all(catalog.by_name[name].is_ready for name in names):
            raise UnavailableError("no replica is ready")
        return JSONResponse({"status": "ok"})

    async def cluster(request: Request) -> Response:
        routers = caller_of(request).routers
        return JSONResponse(
            {
                "default_model": caller_of(request).default_model,
                "failovers": sum(router.metrics.failovers_everywhere for router in routers),
                "recent_failovers": sorted(_losses(routers), key=itemgetter("time")),
                "models": list(map(_model, routers)),
                "replicas": [replica for router in routers for replica in _replicas(router)],
            }
        )

    async def metrics(request: Request) -> Response:
        caller = caller_of(request)
        text = exposition(caller.routers, caller.request_context.rights)
        await asyncio.sleep(0)  # uvloop writes as a turn ends, and the leaders must be told first
        return Response(text, media_type=CONTENT_TYPE_PLAIN_0_0_4)

    async def load(request: Request) -> Response:
        """The requests that are running or waiting."""
        routers = caller_of(request).routers
        groups = (it for each in routers for it in _replicas(each) if it["role"] == "decode")
        placed = (it["running"] + it["waiting"] for it in groups)
        return JSONResponse({"server_load": sum(placed) + sum(each.held for each in routers)})

    async def version(request: Request) -> Response:
        return JSONResponse({"version": metadata.version("lockstep-serve")})

    handlers = health, ready, cluster, metrics, load, version
    ping = Route("/ping", health, methods=["GET", "POST"], name="ping")
    return [ping, *(Route(f"/{handler.__name__}", handler) for handler in handlers)]


def _losses(routers: list[Router]) -> Iterator[dict[str, Any]]:
    for router in routers:
        for loss in router.metrics.losses_everywhere:
            yield {"model": router.config.name, **loss._asdict()}


def _problem(router: Router) -> str | None:
    if problem := router.replicas.problem:
        return problem.cause
    if router.is_healthy:
        return None
    losses = router.metrics.losses_everywhere
    lost = f"; the last to be lost was {losses[-1].group}" if losses else ""
    return f"no group is ready, and Serve is starting one{lost}"


def _model(router: Router) -> dict[str, Any]:
    return {
        "name": router.config.name,
        "state": router.availability,
        "problem": _problem(router),
        "min_replicas": router.config.fewest_replicas,
        "max_replicas": router.config.most_replicas,
        "prefill_replicas": router.config.prefill_replicas or 0,
        **router.config.layout,
        "worker_pool": router.config.worker_pool,
        "held": router.held,
        "adapters": router.adapter_names,
        "paused": router.replicas.serving.pause is not None,
    }


def _resident_adapters(link: GroupLink) -> list[str]:
    return [
        name for name, it in link.serving.adapters.items() if it in link.status.resident_adapters
    ]


def _role(group_id: str) -> str:
    return "prefill" if group_id.startswith(PREFILL_PREFIX) else "decode"


def _state(link: GroupLink) -> str:
    if link.serving.problem:
        return "outdated"
    if link.is_stalled:
        return "stalled"
    return "draining" if link.status.is_draining else "ready"


def _replicas(router: Router) -> Iterator[dict[str, Any]]:
    model = router.config.name
    for link in sorted(router.replicas.versions, key=lambda link: link.group_id):
        yield {
            "id": link.group_id,
            "model": model,
            "role": _role(link.group_id),
            "state": _state(link),
            **asdict(link.status.load),
            "weight_version": link.serving.weight_version,
            "adapters": _resident_adapters(link),
            "ranks": list(map(asdict, link.info.ranks)),
        }
    for group_id in sorted(router.replicas.starting):
        yield {
            "id": group_id,
            "model": model,
            "role": _role(group_id),
            "state": "starting",
            "running": 0,
            "waiting": 0,
            "ranks": [],
        }
