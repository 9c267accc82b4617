"""A gateway's link to one replica group. All its requests share one message in each direction."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any

from lockstep.cluster.rpc.codec import RequestBatchBuilder
from lockstep.cluster.rpc.connection import Connection
from lockstep.cluster.rpc.gossip import Report
from lockstep.cluster.rpc.messages import HEARTBEAT_S, Hello, OutputBatch, RequestBatch, Scheduled
from lockstep.cluster.rpc.watchdog import Watchdog
from lockstep.engine.devices.usage import ResourceUsage
from lockstep.engine.request import Request
from lockstep.engine.runtime_state import Serving

_FULL_CACHE_SHARE = 0.8


class GroupLink:
    """Sends a group its requests in batches, and keeps its latest status and cached prefixes."""

    def __init__(
        self,
        group_id: str,
        hello: Hello,
        connection: Connection,
        wait_closed: Callable[[], Awaitable[object]],
        update: Callable[..., Awaitable[Any]] | None = None,
    ) -> None:
        """`wait_closed` returns or raises once the leader no longer keeps the connection."""
        self.group_id = group_id
        self.info = hello.info
        self.status = hello.status
        self.serving = hello.serving
        self.cached: set[bytes] = set()  # the digests of the prefixes that the group holds
        self.usage: list[ResourceUsage] = []  # by rank
        self.last_used = 0.0
        self._connection = connection
        self._wait_closed = wait_closed
        self._update = update
        self._watchdog = Watchdog(0)
        self._requests: set[str] = set()
        self._unsent = RequestBatchBuilder()
        self._has_unsent = asyncio.Event()

    @property
    def outstanding(self) -> int:
        """Requests running or waiting in the group, from any gateway."""
        return len(self._requests) + self.status.other_gateways_requests

    @property
    def is_full(self) -> bool:
        """Whether a request would have to wait, for a slot or for cache."""
        load = self.status.load
        is_short_of_cache = load.waiting > 0 and load.kv_cache_usage > _FULL_CACHE_SHARE
        return is_short_of_cache or self.outstanding >= self.info.max_num_seqs

    @property
    def is_stalled(self) -> bool:
        return self._watchdog.is_stalled or self.status.has_silent_rank

    def submit(self, request: Request) -> None:
        self._unsent.add(request)
        self._requests.add(request.id)
        self.last_used = time.monotonic()
        self._has_unsent.set()

    def cancel(self, request_id: str) -> None:
        if request_id in self._requests:
            self._requests.remove(request_id)
            self._unsent.cancel(request_id)
            self._has_unsent.set()

    def send_reports(self, reports: dict[str, Report]) -> None:
        """At once, since what a socket has taken outlives this process."""
        self._connection.write(RequestBatch(reports=reports))

    async def update(self, method: str, *arguments: Any) -> Any:
        """Calls a method of the leader's `Updates`, through Ray."""
        assert self._update
        return await self._update(method, *arguments)

    def hear_of(self, serving: Serving) -> None:
        """It comes by the connection and through Ray, in either order."""
        if serving.generation >= self.serving.generation:
            self.serving = serving

    async def run(
        self,
        timeout_s: float,
        on_message: Callable[[OutputBatch | Scheduled], None],
        on_stall: Callable[[], None],
    ) -> None:
        """Carry messages, and raise once the group is dead, broken or silent for `timeout_s`.

        `on_stall` is called whenever `is_stalled` may have changed, and when it begins to drain.
        """
        self._watchdog = Watchdog(timeout_s, on_stall)
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._send())
            tasks.create_task(self._receive(on_message, on_stall))
            tasks.create_task(self._watchdog.run())
            tasks.create_task(self._watch_leader())

    def close(self) -> None:
        self._connection.close()

    async def _send(self) -> None:
        # A write can find the leader dead while its last messages are unread. `_receive` ends too.
        with suppress(OSError):
            while True:
                self._has_unsent.clear()
                batch, self._unsent = self._unsent.build(), RequestBatchBuilder()
                await self._connection.send(batch)
                with suppress(TimeoutError):
                    async with asyncio.timeout(HEARTBEAT_S):
                        await self._has_unsent.wait()

    async def _receive(
        self, on_message: Callable[[OutputBatch | Scheduled], None], on_stall: Callable[[], None]
    ) -> None:
        while True:
            message, before = await self._connection.receive(), self.status
            assert isinstance(message, OutputBatch | Scheduled)
            if isinstance(message, OutputBatch):
                self._apply(message)
            on_message(message)
            self._watchdog.feed()
            begins_draining = self.status.is_draining and not before.is_draining
            if begins_draining or self.status.has_silent_rank != before.has_silent_rank:
                on_stall()
            await asyncio.sleep(0)  # a backlog would be read with no turn for anything else

    async def _watch_leader(self) -> None:
        await self._wait_closed()
        raise ConnectionError("the leader has let this gateway go")

    def _apply(self, batch: OutputBatch) -> None:
        self.status, self.usage = batch.status, batch.usage or self.usage
        self.hear_of(batch.serving or self.serving)
        self._requests.difference_update(each.request_id for each in batch.outputs if each.is_last)
        for digest, is_cached in batch.cache_changes.items():
            (self.cached.add if is_cached else self.cached.discard)(digest)
