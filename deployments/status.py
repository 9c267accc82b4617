"""The routes that operators and load balancers read."""

import asyncio
from dataclasses import asdict
from typing import Any

from ray.exceptions import RayError
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from lockstep.cluster.link import GroupLink
from lockstep.deployments.served_model import ServedModel
from lockstep.engine.errors import UnavailableError


def status_routes(models: list[ServedModel]) -> list[Route]:
    async def health(request: Request) -> Response:
        if waiting := [model.name for model in models if not model.is_ready]:
            raise UnavailableError(f"no replica of {waiting[0]} is ready")
        return JSONResponse({"status": "ok"})

    async def cluster(request: Request) -> Response:
        links = [(model.name, link) for model in models for link in model.router.links]
        replicas = await asyncio.gather(*(_describe(*pair) for pair in links))
        return JSONResponse({"replicas": sorted(replicas, key=lambda replica: replica["id"])})

    return [Route("/health", health), Route("/cluster", cluster)]


async def _describe(model: str, link: GroupLink) -> dict[str, Any]:
    replica = {"id": link.group_id, "model": model, "ranks": list(map(asdict, link.info.ranks))}
    try:
        return replica | {"state": "ready"} | asdict(await link.load())
    except RayError:
        return replica | {"state": "lost"}
