"""One rank of a replica group, as a Ray actor."""

import asyncio
import gc
import logging
import os
import threading
from contextlib import suppress
from dataclasses import astuple, replace
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import ray
from ray.exceptions import RayError

from lockstep.cluster.replica.gpus import pool_gpus
from lockstep.cluster.replica.placement import ranks_on_this_node
from lockstep.cluster.replica.readiness import report_state
from lockstep.cluster.replica.snapshot_transfer import fetch_snapshot, snapshot_root
from lockstep.cluster.replica.state_store import change_state, read_state
from lockstep.cluster.rpc.connection import Listener
from lockstep.cluster.rpc.dispatcher import Dispatcher
from lockstep.cluster.rpc.messages import HEARTBEAT_S, GroupInfo, RankInfo
from lockstep.engine.config import EngineConfig
from lockstep.engine.core.fingerprint import base_id, fingerprint, weight_version
from lockstep.engine.devices.usage import ResourceUsage, resource_usage
from lockstep.engine.distributed.channel import Endpoint, Rendezvous, join
from lockstep.engine.errors import UnavailableError
from lockstep.engine.logs import LogFormat, LogLevel, configure_logs
from lockstep.engine.runtime_state import RuntimeState, Serving
from lockstep.engine.scheduling.scheduler import Load

if TYPE_CHECKING:
    from lockstep.engine.core.loop import Engine
    from lockstep.engine.core.rank import Rank
    from lockstep.engine.updates.worker import UpdateWorker

logger = logging.getLogger(__name__)

_STATE_POLL_S = 1
_RETRY_S = 15
_USAGE_POLL_S = 5
_ALLOCATIONS_BETWEEN_COLLECTIONS = 20_000  # at Python's 700, collecting slows the imports


class _Loaded(NamedTuple):
    rank: "Rank"
    info: GroupInfo
    weight_version: str
    worker: "UpdateWorker | None"


class RankActor:
    """Loads and runs one rank. Rank 0, the leader, also serves the gateways."""

    def __init__(self) -> None:
        self._usage: ResourceUsage = {}
        self._follower: threading.Thread | None = None
        self._ready = asyncio.Event()  # set on the leader only
        self._sessions: dict[bytes, asyncio.Task[None]] = {}  # of gateways, by their keys
        report_state("loading")

    async def configure_logs(self, level: LogLevel, format: LogFormat) -> None:
        configure_logs(level, format)

    async def listen(self) -> Endpoint:
        self._rendezvous = Rendezvous(ray.util.get_node_ip_address())
        return self._rendezvous.endpoint

    async def start(
        self, model: str, config: EngineConfig, rank: int, endpoint: Endpoint, is_prefill: bool
    ) -> None:
        gc.set_threshold(_ALLOCATIONS_BETWEEN_COLLECTIONS)
        loaded = await asyncio.to_thread(self._load, model, config, rank, endpoint)
        started, info, version, worker = loaded
        logger.info("Rank %d of %d is loaded. %s", rank, len(info.ranks), started.description)
        gc.freeze()  # a full collection over PyTorch's modules would stall a step for 100 ms
        if rank == 0:
            engine = started.lead(version)
            info = self._start_transfers(started, engine, info, is_prefill)
            self._dispatcher = Dispatcher(engine, info, Serving(weight_version=version))
            if worker:
                await self._start_updates(model, worker, version, base_id(info.config))
            self._ready.set()
        else:
            self._follower = threading.Thread(target=(worker or started).follow, daemon=True)
            self._follower.start()
        self._usage_watch = asyncio.create_task(self._watch_usage(started))
        report_state("serving")

    async def heartbeat(self, group: list[ResourceUsage]) -> tuple[Load | None, ResourceUsage]:
        """The leader's load, and what this rank uses. The leader passes on what the `group` does.

        It answers slowly, so that Ray has a call to fail if the rank dies.
        """
        await asyncio.sleep(HEARTBEAT_S)
        if self._follower and not self._follower.is_alive():
            raise UnavailableError("it has lost the other ranks")
        if not self._ready.is_set():
            return None, self._usage
        self._dispatcher.require_working()
        self._dispatcher.set_usage(group)
        return self._dispatcher.engine.load, self._usage

    async def _watch_usage(self, rank: "Rank") -> None:
        while True:
            self._usage = await asyncio.to_thread(resource_usage, rank.runner.device)
            await asyncio.sleep(_USAGE_POLL_S)

    def _load(self, model: str, config: EngineConfig, rank: int, endpoint: Endpoint) -> _Loaded:
        meet = partial(join, endpoint, rank) if rank > 0 else self._rendezvous.await_followers
        channel = meet(config.world_size)
        gpu_index = pool_gpus(channel)

        # Only ranks load PyTorch, and only once they know which GPUs it should see.
        from lockstep.engine.core.start import start_rank
        from lockstep.engine.updates.worker import UpdateWorker

        started = start_rank(config, channel, ranks_on_this_node(config), gpu_index)
        layers = list(started.checkpoint.spec.layers_of(started.shards[rank]))
        stage = (config.world_size - 1 - rank) // config.tensor_parallel_size
        place = ray.util.get_node_ip_address(), os.getpid(), stage, (layers[0], layers[-1])
        ranks = channel.all_gather_object(RankInfo(rank, *place))
        own = fingerprint(config, started.checkpoint, started.runner.device.kind)
        gathered = channel.all_gather_object((own, weight_version(config, started.checkpoint)))
        common, version = ("+".join(sorted(set(each))) for each in zip(*gathered, strict=True))
        settings, dtype = (
            config.model_dump(mode="json"),
            started.runner.decoder.kernels.activation_type,
        )
        described = settings, config.max_num_seqs, started.limits, ranks, common
        info, worker = GroupInfo(*described, str(dtype).removeprefix("torch.")), None
        if config.changes_at_run_time:
            worker = UpdateWorker(started, snapshot_root(model), partial(fetch_snapshot, model))
        return _Loaded(started, info, version, worker)

    # The rest is for the leader only.

    async def drain(self) -> None:
        await self._dispatcher.drain()

    async def update(self, method: str, *arguments: Any) -> Any:
        """Calls a method of `Updates`. Gateways hear of any change before its caller does."""
        if method == "apply":
            arguments = (arguments[0].of_base(self._base),)
        result = await asyncio.to_thread(getattr(self._updates, method), *arguments)
        self._dispatcher.set_serving(self._updates.serving)
        return result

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

    def _start_transfers(
        self, leader: "Rank", engine: "Engine", info: GroupInfo, is_prefill: bool
    ) -> GroupInfo:
        """Any decoding group can fetch, so prefill replicas can be added with no restart."""
        from lockstep.engine.disaggregation.fetcher import Fetcher
        from lockstep.engine.disaggregation.prefiller import Prefiller

        if not is_prefill:
            Fetcher(leader, engine)
            return info
        host = ray.util.get_node_ip_address()
        endpoint = Prefiller(
            leader, engine, host, lambda: self._dispatcher.has_silent_rank
        ).endpoint
        return replace(info, prefill_endpoint=astuple(endpoint))

    async def _start_updates(
        self, model: str, worker: "UpdateWorker", version: str, base: str
    ) -> None:
        from lockstep.engine.updates.leader import Updates

        self._base, state = base, (await asyncio.to_thread(read_state, model)).of_base(base)
        engine = self._dispatcher.engine
        self._updates = await asyncio.to_thread(Updates, worker, engine, version, state)
        if state.with_configured(configured := self._updates.configured) != state:
            state = await asyncio.to_thread(
                change_state, model, base, lambda latest: latest.with_configured(configured)
            )
        await self.update("apply", state)
        self._state_watch = asyncio.create_task(self._watch_state(model, state))

    async def _watch_state(self, model: str, state: RuntimeState) -> None:
        """Catches the changes that no gateway brings, such as those made while it was starting."""
        while True:
            await asyncio.sleep(_RETRY_S if self._updates.serving.problem else _STATE_POLL_S)
            with suppress(RayError, OSError):  # the head may be away
                state = await asyncio.to_thread(read_state, model, state)
            await self.update("apply", state)

    async def _serve_gateway(self, listener: Listener, timeout_s: float) -> None:
        try:
            await self._dispatcher.serve(await listener.accept(), timeout_s)
        except TimeoutError:
            pass  # the gateway never came
        except Exception:
            logger.exception("The link to a gateway failed. The gateway will open another")
