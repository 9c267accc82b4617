"""One rank of a replica group, as a Ray actor."""

import asyncio
import gc
import logging
import os
import threading
from dataclasses import astuple
from functools import partial
from typing import TYPE_CHECKING

import ray

from lockstep.cluster.replica.gpus import pool_gpus
from lockstep.cluster.replica.placement import ranks_on_this_node
from lockstep.cluster.replica.readiness import report_state
from lockstep.cluster.rpc.connection import Listener
from lockstep.cluster.rpc.dispatcher import Dispatcher
from lockstep.cluster.rpc.messages import HEARTBEAT_S, GroupInfo, RankInfo
from lockstep.engine.config import EngineConfig
from lockstep.engine.core.fingerprint import fingerprint
from lockstep.engine.distributed.channel import Endpoint, Rendezvous, join
from lockstep.engine.errors import UnavailableError
from lockstep.engine.logs import log_to_stderr
from lockstep.engine.scheduling.scheduler import Load

if TYPE_CHECKING:
    from lockstep.engine.core.rank import Rank

logger = logging.getLogger(__name__)


class RankActor:
    """Loads and runs one rank. Rank 0, the leader, also serves the gateways."""

    def __init__(self) -> None:
        log_to_stderr()
        self._follower: threading.Thread | None = None
        self._ready = asyncio.Event()  # set on the leader only
        self._sessions: dict[bytes, asyncio.Task[None]] = {}  # of gateways, by their keys
        report_state("loading")

    async def listen(self) -> Endpoint:
        self._rendezvous = Rendezvous(ray.util.get_node_ip_address())
        return self._rendezvous.endpoint

    async def start(self, config: EngineConfig, rank: int, endpoint: Endpoint) -> None:
        started, info = await asyncio.to_thread(self._load, config, rank, endpoint)
        logger.info("Rank %d of %d is loaded. %s", rank, len(info.ranks), started.description)
        gc.freeze()  # a full collection over PyTorch's modules would stall a step for 100 ms
        if rank == 0:
            self._dispatcher = Dispatcher(started.lead(), info)
            self._ready.set()
        else:
            self._follower = threading.Thread(target=started.follow, daemon=True)
            self._follower.start()
        report_state("serving")

    async def heartbeat(self) -> Load | None:
        """The leader's load. It answers slowly, so that Ray has a call to fail if the rank dies."""
        await asyncio.sleep(HEARTBEAT_S)
        if self._follower and not self._follower.is_alive():
            raise UnavailableError("it has lost the other ranks")
        if not self._ready.is_set():
            return None
        self._dispatcher.require_working()
        return self._dispatcher.engine.load

    def _load(
        self, config: EngineConfig, rank: int, endpoint: Endpoint
    ) -> tuple["Rank", GroupInfo]:
        meet = partial(join, endpoint, rank) if rank > 0 else self._rendezvous.await_followers
        channel = meet(config.tensor_parallel_size)
        gpu_index = pool_gpus(channel)

        # Only ranks load PyTorch, and only once they know which GPUs it should see.
        from lockstep.engine.core.rank import start_rank

        started = start_rank(config, channel, ranks_on_this_node(config), gpu_index)
        ranks = channel.all_gather_object(
            RankInfo(rank, ray.util.get_node_ip_address(), os.getpid())
        )
        prints = channel.all_gather_object(
            fingerprint(config, started.checkpoint, started.runner.device.kind)
        )
        settings, common = config.model_dump(mode="json"), "+".join(sorted(set(prints)))
        return started, GroupInfo(settings, config.max_num_seqs, started.limits, ranks, common)

    # The rest is for the leader only.

    async def drain(self) -> None:
        await self._dispatcher.drain()

    async def set_silent_rank(self, has_silent_rank: bool) -> None:
        self._dispatcher.set_silent_rank(has_silent_rank)

    async def accept_gateway(self, timeout_s: float) -> tuple[str, int, bytes]:
        """Listens for a gateway, which may be of another build, so the endpoint is a tuple."""
        await self._ready.wait()
        self._dispatcher.require_working()
        listener = Listener(timeout_s)
        await listener.open(ray.util.get_node_ip_address())
        key = listener.endpoint.key
        self._sessions[key] = session = asyncio.create_task(
            self._serve_gateway(listener, timeout_s)
        )
        session.add_done_callback(lambda _: self._sessions.pop(key))
        return astuple(listener.endpoint)

    async def wait_closed(self, key: bytes) -> None:
        """Returns when that connection ends. Ray fails it if the node is lost, and knows first."""
        if session := self._sessions.get(key):
            await asyncio.wait([session])

    async def _serve_gateway(self, listener: Listener, timeout_s: float) -> None:
        try:
            await self._dispatcher.serve(await listener.accept(), timeout_s)
        except TimeoutError:
            pass  # the gateway never came
        except Exception:
            logger.exception("The link to a gateway failed. The gateway will open another")
