"""One rank of a replica group, as a Ray actor."""

import asyncio
import gc
import logging
import os
import threading
from dataclasses import dataclass
from functools import partial

import ray

from lockstep.cluster.dispatcher import Dispatcher
from lockstep.cluster.gpus import pool_gpus
from lockstep.cluster.placement import ranks_on_this_node
from lockstep.engine.config import EngineConfig
from lockstep.engine.errors import UnavailableError
from lockstep.engine.limits import ModelLimits
from lockstep.engine.logs import log_to_stderr
from lockstep.engine.parallel.channel import Invitation, Rendezvous, join
from lockstep.engine.request import Output, Request
from lockstep.engine.scheduling.scheduler import Load

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class RankInfo:
    rank: int
    node: str
    pid: int


@dataclass(frozen=True)
class GroupInfo:
    limits: ModelLimits
    ranks: list[RankInfo]


class RankActor:
    def __init__(self) -> None:
        log_to_stderr()
        self._follower: threading.Thread | None = None
        self._ready = asyncio.Event()

    async def invite(self) -> Invitation:
        self._rendezvous = Rendezvous(ray.util.get_node_ip_address())
        return self._rendezvous.invitation

    async def start(self, config: EngineConfig, rank: int, invitation: Invitation) -> None:
        size = config.tensor_parallel_size
        meet = partial(join, invitation, rank) if rank > 0 else self._rendezvous.await_followers
        channel = await asyncio.to_thread(meet, size)
        gpu_index = await asyncio.to_thread(pool_gpus, channel)

        # Only ranks load PyTorch, and only once they know which GPUs it should see.
        from lockstep.engine.rank import start_rank

        started = await asyncio.to_thread(
            start_rank, config, channel, ranks_on_this_node(), gpu_index
        )
        here = RankInfo(rank, ray.util.get_node_ip_address(), os.getpid())
        ranks = await asyncio.to_thread(channel.collect, here)
        logger.info("Rank %d of %d is loaded. %s", rank, len(ranks), started.description)
        gc.freeze()  # a full collection over PyTorch's modules would stall a step for 100 ms
        if rank == 0:
            self._dispatcher = Dispatcher(started.lead())
            self._info = GroupInfo(started.limits, ranks)
            self._ready.set()
        else:
            self._follower = threading.Thread(target=started.follow, daemon=True)
            self._follower.start()

    async def check_health(self) -> None:
        if self._follower is not None:
            if not self._follower.is_alive():
                raise UnavailableError("a rank has lost its group")
        else:
            self._dispatcher.require_working()
            self._dispatcher.drop_abandoned()

    # Gateways call the rest, on the leader only.

    async def admit(self, gateway: str) -> GroupInfo:
        await self._ready.wait()
        self._dispatcher.admit(gateway)
        return self._info

    async def send(self, gateway: str, requests: list[Request], cancelled: list[str]) -> None:
        self._dispatcher.send(gateway, requests, cancelled)

    async def receive(self, gateway: str) -> list[Output]:
        return await self._dispatcher.receive(gateway)

    async def load(self) -> Load:
        return self._dispatcher.engine.load
