"""Lets any number of gateways use one engine, each getting the outputs of its own requests."""

import asyncio
from collections import defaultdict, deque
from concurrent.futures import Future
from typing import TYPE_CHECKING

from lockstep.cluster.rpc.codec import requests_in
from lockstep.cluster.rpc.connection import Connection
from lockstep.cluster.rpc.gossip import Gossip
from lockstep.cluster.rpc.messages import (
    HEARTBEAT_S,
    GroupInfo,
    Hello,
    ReplicaStatus,
    RequestBatch,
    Scheduled,
)
from lockstep.cluster.rpc.outbox import Outbox
from lockstep.cluster.rpc.watchdog import Watchdog
from lockstep.engine.devices.usage import ResourceUsage
from lockstep.engine.errors import UnavailableError
from lockstep.engine.request import Output
from lockstep.engine.runtime_state import Serving

if TYPE_CHECKING:
    from lockstep.engine.core.loop import Engine


class Dispatcher:
    """Serves one engine to many gateways. Use it from one event loop."""

    def __init__(self, engine: "Engine", info: GroupInfo, serving: Serving) -> None:
        self.engine = engine
        self._serving = serving
        self._info = info
        self._usage: list[ResourceUsage] = []
        self._is_draining = False
        self.has_silent_rank = False
        self._gateways: dict[Outbox, Connection] = {}
        self._outbox_for: dict[str, Outbox] = {}  # by request
        self._gossip = Gossip()
        self._cached: set[bytes] = set()
        self._cache_changes: deque[tuple[bytes, bool]] = deque()  # filled by the engine's thread
        self._loop = asyncio.get_running_loop()
        engine.watch_cache(lambda *change: self._cache_changes.append(change))
        engine.start(self._deliver, self._on_scheduled)

    def require_working(self) -> None:
        if self.engine.failure is not None:
            raise UnavailableError(f"the engine stopped: {self.engine.failure}")

    def set_silent_rank(self, has_silent_rank: bool) -> None:
        self.has_silent_rank = has_silent_rank
        for outbox in self._gateways:
            outbox.flush()

    def set_serving(self, serving: Serving) -> None:
        if serving != self._serving:
            self._serving = serving
            for outbox in self._gateways:
                outbox.serving = serving
                outbox.flush()

    def set_usage(self, usage: list[ResourceUsage]) -> None:
        if usage != self._usage:
            self._usage = usage
            for outbox in self._gateways:
                outbox.usage = usage

    async def serve(self, gateway: Connection, timeout_s: float) -> None:
        """Serve a gateway until it goes or falls silent, and then cancel its work."""
        outbox, watchdog = Outbox(), Watchdog(timeout_s)
        outbox.cache_changes = dict.fromkeys(self._cached, True)
        outbox.reports, outbox.usage = dict(self._gossip.reports), self._usage
        self._gateways[outbox] = gateway
        try:
            await gateway.send(Hello(self._info, self._status(outbox), self._serving))
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(self._receive(gateway, outbox, watchdog))
                tasks.create_task(self._send(gateway, outbox))
                tasks.create_task(watchdog.run())
        except* (OSError, UnavailableError):
            pass
        finally:
            del self._gateways[outbox]
            self._cancel(outbox, sorted(outbox.requests))
            gateway.close()

    async def drain(self) -> None:
        """Return once the gateways have had time to learn of this, and have all their answers."""
        self._is_draining = True
        for outbox in self._gateways:
            outbox.flush()
        await asyncio.sleep(2 * HEARTBEAT_S)
        while self._prompts or any(box.requests or box.outputs for box in self._gateways):
            await asyncio.sleep(HEARTBEAT_S)
        await asyncio.sleep(HEARTBEAT_S)  # the last answer may be on its way

    async def _receive(self, gateway: Connection, outbox: Outbox, watchdog: Watchdog) -> None:
        while True:
            batch = await gateway.receive()
            assert isinstance(batch, RequestBatch)
            watchdog.feed()
            self.require_working()
            if requests := requests_in(batch):
                outbox.requests.update(request.id for request in requests)
                self._outbox_for |= {request.id: outbox for request in requests}
                self.engine.submit(requests)
            self._cancel(outbox, batch.cancelled)
            news = self._gossip.merge(batch.reports)
            for each in self._gateways:
                each.reports |= news

    async def _send(self, gateway: Connection, outbox: Outbox) -> None:
        while True:
            await outbox.due()
            self.require_working()  # a broken engine's answers are no answers: others can give them
            await gateway.send(outbox.take(self._status(outbox)))
            await asyncio.sleep(0)  # a large output takes many messages

    @property
    def _prompts(self) -> int:
        """A prefill group's work, which comes from decoding groups."""
        load = self.engine.load
        return load.running + load.waiting if self._info.prefill_endpoint else 0

    def _status(self, outbox: Outbox) -> ReplicaStatus:
        others = len(self._outbox_for) - len(outbox.requests) + self._prompts
        engine, health = self.engine, (self._is_draining, self.has_silent_rank)
        return ReplicaStatus(engine.load, others, *health, engine.lag_s, engine.resident_adapters)

    def _cancel(self, outbox: Outbox, request_ids: list[str]) -> None:
        for request_id in request_ids:
            self._outbox_for.pop(request_id, None)
            outbox.forget(request_id)
        if request_ids:
            self.engine.cancel(request_ids)

    def _on_scheduled(self, request_ids: list[str]) -> Future[None]:
        return asyncio.run_coroutine_threadsafe(self._tell_scheduled(request_ids), self._loop)

    async def _tell_scheduled(self, request_ids: list[str]) -> None:
        """Write to each gateway without waiting: what a socket has taken outlives this process."""
        by_outbox: dict[Outbox, list[str]] = defaultdict(list)
        for request_id in request_ids:
            if outbox := self._outbox_for.get(request_id):
                by_outbox[outbox].append(request_id)
        for outbox, own in by_outbox.items():
            self._gateways[outbox].write(Scheduled(own))

    def _deliver(self, outputs: list[Output]) -> None:
        self._loop.call_soon_threadsafe(self._distribute, outputs)

    def _distribute(self, outputs: list[Output]) -> None:
        for output in outputs:
            if outbox := self._outbox_for.get(output.request_id):
                outbox.put(output)
                if output.is_last:
                    del self._outbox_for[output.request_id]
        while self._cache_changes:
            digest, is_cached = self._cache_changes.popleft()
            (self._cached.add if is_cached else self._cached.discard)(digest)
            for outbox in self._gateways:
                outbox.cache_changes[digest] = is_cached
