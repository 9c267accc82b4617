"""When a new gateway may tell Serve that it runs. Old gateways and clusters are retired on that."""

import asyncio
import time
from collections.abc import Collection
from contextlib import suppress

from ray.exceptions import RayError

from lockstep.cluster.rpc.discovery import has_foreign_leaders
from lockstep.deployments.routing.router import Router
from lockstep.deployments.serve.state import applications, replica_ids

_POLL_S = 0.2


async def until_able_to_serve(routers: Collection[Router]) -> None:
    """Waits until `can_serve` holds, but no longer than a request would.

    Another release's groups are about to go, and strand what its gateways hold. So beside those,
    it takes over at once, and holds calls itself.
    """
    deadline = time.monotonic() + max(router.config.queue_timeout for router in routers)
    while time.monotonic() < deadline:
        with suppress(RayError):  # Serve's controller may be restarting
            if await asyncio.to_thread(has_foreign_leaders):
                return
            if can_serve(routers, await asyncio.to_thread(_applications_with_replicas)):
                return
        await asyncio.sleep(_POLL_S)


def can_serve(routers: Collection[Router], with_replicas: Collection[str]) -> bool:
    """Whether it reaches every model that has loaded, and has something to offer or to explain.

    A model that is broken or short of nodes holds nothing up. One that is loading does so only
    while no other could be called.
    """
    awaited = [each for each in routers if not (each.is_ready or each.replicas.problem)]
    if any(each.config.application_name in with_replicas for each in awaited):
        return False
    return not awaited or any(each.is_ready or not each.config.fewest_replicas for each in routers)


def _applications_with_replicas() -> set[str]:
    return {name for name, each in applications().items() if replica_ids(each, "RUNNING")}
