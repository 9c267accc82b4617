"""One copy of a model: rank actors in the current placement group, which live and die together."""

import asyncio
import logging
import secrets
from contextlib import suppress
from typing import Any

import ray
from ray.exceptions import RayError, RayTaskError
from ray.util.placement_group import PlacementGroup
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from lockstep.cluster.replica.rank_actor import RankActor
from lockstep.cluster.rpc.discovery import leader_name
from lockstep.cluster.rpc.messages import PREFILL_PREFIX
from lockstep.cluster.rpc.watchdog import Watchdog
from lockstep.engine.config import EngineConfig
from lockstep.engine.devices.usage import ResourceUsage
from lockstep.engine.logs import LogFormat, LogLevel
from lockstep.engine.scheduling.scheduler import Load

logger = logging.getLogger(__name__)


class ReplicaGroup:
    """Watches its ranks, and ends them all when one fails. They also end with this process."""

    def __init__(
        self, model: str, config: EngineConfig, timeout_s: float, is_prefill: bool
    ) -> None:
        """A rank that is silent for `timeout_s` counts as frozen."""
        self.load: Load | None = None
        self.failure: str | None = None
        self._model, self._config, self._is_prefill = model, config, is_prefill
        self._timeout_s = timeout_s
        if (placement_group := ray.util.get_current_placement_group()) is None:
            raise RuntimeError("a replica group needs a placement group made of `group_bundles`")
        group_id = PREFILL_PREFIX * is_prefill + secrets.token_hex(4)
        self._title = f"Group {group_id} of {model}"
        self._ranks = place_ranks(leader_name(model, group_id), placement_group, config.world_size)
        self._usage: list[ResourceUsage] = [{} for _ in self._ranks]
        # Loading holds the interpreter for long stretches, which is no fault.
        loading_s = max(timeout_s, config.step_timeout)
        self._watchdogs = [Watchdog(loading_s, self._report_silence) for _ in self._ranks]
        self._watches = [asyncio.create_task(self._watch(rank)) for rank in range(len(self._ranks))]

    async def start(self, logs: tuple[LogLevel, LogFormat], placing_s: float | None = None) -> None:
        """Raises `TimeoutError` unless every rank has its process within `placing_s`."""
        try:
            async with asyncio.timeout(placing_s):
                await asyncio.gather(*(actor.configure_logs.remote(*logs) for actor in self._ranks))
            endpoint = await self._ranks[0].listen.remote()
            await asyncio.gather(
                *(
                    actor.start.remote(self._model, self._config, rank, endpoint, self._is_prefill)
                    for rank, actor in enumerate(self._ranks)
                )
            )
        except (RayError, TimeoutError):
            self._end()
            raise

    async def until_ended(self) -> None:
        await asyncio.wait(self._watches)

    async def stop(self) -> None:
        """Take no more requests, and finish those in hand."""
        if self.failure is None and self.load is not None:
            logger.info("%s is draining", self._title)
            with suppress(RayError):
                await self._ranks[0].drain.remote()
        self._end()

    async def _watch(self, rank: int) -> None:
        watchdog = self._watchdogs[rank]
        try:
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(self._take_heartbeat(rank))
                tasks.create_task(watchdog.run())
        except ExceptionGroup as errors:
            match errors.exceptions[0]:
                case RayTaskError() as error:
                    cause = f"failed: {error.cause}"
                case RayError():
                    cause = "died"
                case TimeoutError():
                    cause = f"has not answered for {watchdog.timeout_s:g} s"
                case error:
                    cause = f"can no longer be watched: {error!r}"
        self.failure = f"{self._title} is lost: rank {rank} {cause}"
        logger.error("%s", self.failure)
        self._end()

    async def _take_heartbeat(self, rank: int) -> None:
        while True:
            beat = self._ranks[rank].heartbeat.remote([] if rank else self._usage)
            load, self._usage[rank] = await beat
            self.load = load or self.load
            self._watchdogs[rank].feed()
            if self.load:
                self._watchdogs[rank].timeout_s = self._timeout_s

    def _report_silence(self) -> None:
        """Tells the leader of a silent follower: gateways hear only the leader, which talks on."""
        if self.load:
            is_silent = any(watchdog.is_stalled for watchdog in self._watchdogs[1:])
            self._ranks[0].set_silent_rank.remote(is_silent)

    def _end(self) -> None:
        """Kills every rank. Gateways see the leader die, and move their requests at once."""
        for watch, actor in zip(self._watches, self._ranks, strict=True):
            watch.cancel()
            ray.kill(actor)


def place_ranks(leader: str, placement_group: PlacementGroup, count: int) -> list[Any]:
    """`count` ranks, which share out the bundles in order. The first is named `leader`."""
    bundles = placement_group.bundle_specs
    sharers = count // len(bundles)
    share = {name: amount / sharers for name, amount in bundles[0].items()}
    return [
        ray.remote(RankActor)
        .options(
            name=leader if rank == 0 else None,
            num_cpus=share.get("CPU", 0),
            num_gpus=share.get("GPU", 0),
            resources={name: share[name] for name in share.keys() - {"CPU", "GPU"}},
            scheduling_strategy=PlacementGroupSchedulingStrategy(placement_group, rank // sharers),
            enable_task_events=False,
        )
        .remote()
        for rank in range(count)
    ]
