"""The deployment whose every replica supervises one replica group."""

from lockstep.cluster.replica_group import ReplicaGroup
from lockstep.deployments.autoscaling import DEMAND, demand
from lockstep.deployments.config import ModelConfig
from lockstep.engine.errors import UnavailableError
from lockstep.engine.logs import log_to_stderr


class Replica:
    """When its health check fails, Serve replaces it, and with it every rank of its group."""

    async def __init__(self, config: ModelConfig) -> None:  # type: ignore[misc]  # Serve awaits it
        log_to_stderr()
        self._config = config
        self._group = ReplicaGroup(config.name, config, config.watchdog_timeout)
        await self._group.start()

    async def check_health(self) -> None:
        if self._group.failure:
            raise UnavailableError(self._group.failure)

    async def record_autoscaling_stats(self) -> dict[str, float]:
        load = self._group.load
        return {DEMAND: demand(load, self._config) if load else 0.0}

    async def wake(self) -> None:
        """Does nothing: it is the waiting call that tells Serve of demand for a model at zero."""

    async def __del__(self) -> None:
        """Serve awaits this, for up to the drain timeout."""
        await self._group.stop()
