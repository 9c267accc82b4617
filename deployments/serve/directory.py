"""All that routing asks of Ray and Serve."""

import asyncio
from contextlib import suppress

from ray import serve
from ray.exceptions import RayError

from lockstep.cluster.rpc.discovery import live_groups, open_link
from lockstep.cluster.rpc.link import GroupLink
from lockstep.deployments.config import ModelConfig
from lockstep.deployments.serve.diagnosis import Problem, diagnose

_WAKE_AGAIN_S = 2.0


class Directory:
    """Its methods raise `RayError` while the head node is out of reach."""

    async def find_groups(self, config: ModelConfig) -> set[str]:
        return await asyncio.to_thread(live_groups, config.name)

    async def connect(self, config: ModelConfig, group_id: str) -> GroupLink:
        """Waits until the group can answer. Raises `LookupError` if there is no such group."""
        return await open_link(config.name, group_id, config.watchdog_timeout)

    async def diagnose(self, config: ModelConfig, is_awaited: bool) -> Problem | None:
        return await asyncio.to_thread(diagnose, config, is_awaited)

    async def wake(self, config: ModelConfig) -> None:
        """Keeps a call waiting until the model has a group."""
        with suppress(RayError, serve.exceptions.RayServeException):  # it is being replaced
            handle = await asyncio.to_thread(serve.get_app_handle, config.application_name)
            await handle.wake.remote()
        await asyncio.sleep(_WAKE_AGAIN_S)
