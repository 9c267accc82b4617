"""One copy of a model: rank actors in the current placement group, which live and die together."""

import asyncio
import secrets
from typing import Any

import ray
from ray.util.placement_group import PlacementGroup
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from lockstep.cluster.placement import leader_name, rank_resources
from lockstep.cluster.rank_actor import RankActor
from lockstep.engine.config import EngineConfig


class ReplicaGroup:
    """The ranks belong to the process that made this, and end with it."""

    def __init__(self, model: str, config: EngineConfig) -> None:
        self._config = config
        if (placement_group := ray.util.get_current_placement_group()) is None:
            raise RuntimeError("a replica group needs a placement group made of `group_bundles`")
        self._ranks = place_ranks(model, config, placement_group)

    async def start(self) -> None:
        invitation = await self._ranks[0].invite.remote()
        await asyncio.gather(
            *(
                actor.start.remote(self._config, rank, invitation)
                for rank, actor in enumerate(self._ranks)
            )
        )

    async def check_health(self) -> None:
        await asyncio.gather(*(actor.check_health.remote() for actor in self._ranks))


def place_ranks(model: str, config: EngineConfig, placement_group: PlacementGroup) -> list[Any]:
    resources = rank_resources(config)
    gpus = resources.pop("GPU", 0)
    return [
        ray.remote(RankActor)
        .options(
            name=leader_name(model, secrets.token_hex(4)) if rank == 0 else None,
            num_cpus=0,
            num_gpus=gpus,
            resources=resources,
            scheduling_strategy=PlacementGroupSchedulingStrategy(placement_group, rank + 1),
            enable_task_events=False,
        )
        .remote()
        for rank in range(config.tensor_parallel_size)
    ]
