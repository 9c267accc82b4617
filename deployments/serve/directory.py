"""Routing's `Directory`, on Ray and Serve."""

import asyncio
from contextlib import suppress

from ray import serve
from ray.exceptions import RayError

from lockstep.cluster.replica.placement import shortage
from lockstep.cluster.rpc.discovery import live_groups, open_link
from lockstep.cluster.rpc.link import GroupLink
from lockstep.deployments.config import ModelConfig
from lockstep.deployments.routing.directory import Directory, Problem
from lockstep.deployments.serve.state import applications, failure_to_start

_WAKE_AGAIN_S = 2.0


class ServeDirectory(Directory):
    """Finds groups among Ray's named actors, and asks Serve why there are none."""

    async def find_groups(self, config: ModelConfig) -> set[str]:
        return await asyncio.to_thread(live_groups, config.name)

    async def connect(self, config: ModelConfig, group_id: str) -> GroupLink:
        return await open_link(config.name, group_id, config.watchdog_timeout)

    async def diagnose(self, config: ModelConfig, is_awaited: bool) -> Problem | None:
        return await asyncio.to_thread(_diagnose, config, is_awaited)

    async def wake(self, config: ModelConfig) -> None:
        with suppress(RayError, serve.exceptions.RayServeException):  # it is being replaced
            handle = await asyncio.to_thread(serve.get_app_handle, config.application_name)
            await handle.wake.remote()
        await asyncio.sleep(_WAKE_AGAIN_S)


def _diagnose(config: ModelConfig, is_awaited: bool) -> Problem | None:
    name, found = config.application_name, applications()
    if name not in found:
        return Problem(f"Serve has no application {name}")
    if cause := failure_to_start(found[name]):
        return Problem(cause, is_final=True)
    lacks = shortage([config.groups(1)]) if config.fewest_replicas or is_awaited else []
    return Problem(lacks[0]) if lacks else None
