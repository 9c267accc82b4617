"""A gateway's line to one replica group. All its requests share one message in each direction."""

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import ray

from lockstep.cluster.messages import LONGEST_SILENCE_S, Mail, Notice, Order, Receipt, Standing
from lockstep.cluster.placement import leader_name
from lockstep.cluster.rank_actor import GroupInfo
from lockstep.cluster.wire import Wire
from lockstep.engine.errors import UnavailableError
from lockstep.engine.request import Output, Request

Listener = Callable[[Output], None]

_FULL_CACHE_SHARE = 0.8


class GroupLink:
    def __init__(
        self, group_id: str, info: GroupInfo, standing: Standing, wire: Wire, ending: Any
    ) -> None:
        """`ending` is a Ray call that lasts as long as the leader keeps the wire."""
        self.group_id = group_id
        self.info = info
        self.standing = standing
        self.cached: set[bytes] = set()  # the digests of the prefixes that the group holds
        self.last_used = 0.0
        self._wire = wire
        self._ending = ending
        self._listeners: dict[str, Listener] = {}
        self._unsent = Order()
        self._unconfirmed: set[str] = set()
        self._has_order = asyncio.Event()

    @classmethod
    async def open(cls, model: str, group_id: str, patience_s: float) -> "GroupLink":
        """Waits until the group can answer."""
        leader = await asyncio.to_thread(ray.get_actor, leader_name(model, group_id))
        info, invitation = await leader.admit.remote(patience_s)
        try:
            async with asyncio.timeout(patience_s):
                wire = await Wire.dial(invitation)
                standing = await wire.receive()
        except OSError as error:
            raise UnavailableError(
                f"a gateway cannot reach group {group_id} at port {invitation.port} of "
                f"{invitation.host}: {str(error) or 'nothing answers'}"
            ) from error
        return cls(group_id, info, standing, wire, leader.outlast.remote(invitation))

    @property
    def outstanding(self) -> int:
        """Requests running or waiting in the group, from any gateway."""
        return len(self._listeners) + self.standing.other_gateways_requests

    @property
    def is_full(self) -> bool:
        """Whether a request would have to wait, for a seat or for cache."""
        load = self.standing.load
        is_short_of_cache = load.waiting > 0 and load.kv_cache_usage > _FULL_CACHE_SHARE
        return is_short_of_cache or self.outstanding >= self.info.config.max_num_seqs

    def submit(self, request: Request, listener: Listener) -> None:
        self.last_used = time.monotonic()
        self._listeners[request.id] = listener
        self._unsent.requests.append(request)
        self._unconfirmed.add(request.id)
        self._has_order.set()

    def has_delivered(self, request_id: str) -> bool:
        return request_id not in self._unconfirmed

    def cancel(self, request_id: str) -> None:
        if self._listeners.pop(request_id, None):
            self._unsent.cancelled.append(request_id)
            self._has_order.set()

    def post(self, notices: dict[str, Notice]) -> None:
        self._unsent.notices |= notices
        self._has_order.set()

    async def run(self, patience_s: float, read: Callable[[dict[str, Notice]], None]) -> None:
        """Carry messages, and raise once the group is dead, broken or silent for `patience_s`."""
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._send())
            tasks.create_task(self._receive(patience_s, read))
            tasks.create_task(self._await_ending())

    def close(self) -> None:
        self._wire.close()

    async def _send(self) -> None:
        while True:
            self._has_order.clear()
            order, self._unsent = self._unsent, Order()
            await self._wire.send(order)
            with suppress(TimeoutError):
                async with asyncio.timeout(LONGEST_SILENCE_S):
                    await self._has_order.wait()

    async def _receive(self, patience_s: float, read: Callable[[dict[str, Notice]], None]) -> None:
        while True:
            async with asyncio.timeout(patience_s):
                message = await self._wire.receive()
            if isinstance(message, Receipt):
                self._unconfirmed.difference_update(message.request_ids)
            else:
                mail, self.standing = message
                self._sort(mail)
                read(mail.notices)

    async def _await_ending(self) -> None:
        await self._ending
        raise ConnectionError("the leader has let this gateway go")

    def _sort(self, mail: Mail) -> None:
        for request_id, output in mail.outputs.items():
            if listener := self._listeners.get(request_id):
                if output.is_last:
                    del self._listeners[request_id]
                listener(output)
        for digest, is_cached in mail.cache_changes.items():
            (self.cached.add if is_cached else self.cached.discard)(digest)
