"""One copy of a model: rank actors in the current placement group, which live and die together."""

import asyncio
import secrets
from typing import Any

import ray
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from lockstep.cluster.placement import leader_name, rank_resources
from lockstep.cluster.rank_actor import RankActor
from lockstep.engine.config import EngineConfig


class ReplicaGroup:
    """The ranks belong to the process that made this, and end with it."""

    def __init__(self, model: str, config: EngineConfig) -> None:
        self._config = config
        name = leader_name(model, secrets.token_hex(4))
        self._ranks = [
            self._place(rank, name if rank == 0 else None)
            for rank in range(config.tensor_parallel_size)
        ]

    async def start(self) -> None:
        invitation = await self._ranks[0].open_lobby.remote()
        await asyncio.gather(
            *(
                actor.start.remote(self._config, rank, invitation)
                for rank, actor in enumerate(self._ranks)
            )
        )

    async def check_health(self) -> None:
        await asyncio.gather(*(actor.check_health.remote() for actor in self._ranks))

    def _place(self, rank: int, name: str | None) -> Any:
        if (placement_group := ray.util.get_current_placement_group()) is None:
            raise RuntimeError("a replica group needs a placement group made of `group_bundles`")
        bundle = PlacementGroupSchedulingStrategy(placement_group, rank + 1)
        return (
            ray.remote(RankActor)
            .options(
                name=name,
                num_cpus=0,
                resources=rank_resources(self._config),
                scheduling_strategy=bundle,
                enable_task_events=False,
            )
            .remote()
        )
