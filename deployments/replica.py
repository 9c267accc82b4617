"""The deployment whose every replica supervises one replica group."""

from lockstep.cluster.replica_group import ReplicaGroup
from lockstep.deployments.config import ModelConfig


class Replica:
    """When its health check fails, Serve replaces it, and with it every rank of its group."""

    async def __init__(self, config: ModelConfig) -> None:  # type: ignore[misc]  # Serve awaits it
        self._group = ReplicaGroup(config.name, config)
        await self._group.start()

    async def check_health(self) -> None:
        await self._group.check_health()
