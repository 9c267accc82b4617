"""A gateway's line to one replica group. All its requests share one message in each direction."""

import asyncio
import secrets
import time
from collections.abc import Callable
from typing import Any

import ray

from lockstep.cluster.dispatcher import Standing
from lockstep.cluster.mailbox import Notice
from lockstep.cluster.placement import leader_name
from lockstep.cluster.rank_actor import GroupInfo
from lockstep.engine.request import Output, Request

Listener = Callable[[Output], None]

_FULL_CACHE_SHARE = 0.8


class GroupLink:
    def __init__(
        self, group_id: str, leader: Any, gateway: str, info: GroupInfo, standing: Standing
    ) -> None:
        self.group_id = group_id
        self.info = info
        self.standing = standing
        self.cached: set[bytes] = set()  # the digests of the prefixes that the group holds
        self.last_used = 0.0
        self._leader = leader
        self._gateway = gateway
        self._listeners: dict[str, Listener] = {}
        self._unsent: list[Request] = []
        self._unconfirmed: set[str] = set()
        self._cancelled: list[str] = []
        self._has_mail = asyncio.Event()

    @classmethod
    async def open(cls, model: str, group_id: str) -> "GroupLink":
        """Waits until the group can answer."""
        leader = await asyncio.to_thread(ray.get_actor, leader_name(model, group_id))
        gateway = secrets.token_hex(8)
        return cls(group_id, leader, gateway, *await leader.admit.remote(gateway))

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
        self._unsent.append(request)
        self._unconfirmed.add(request.id)
        self._has_mail.set()

    def has_delivered(self, request_id: str) -> bool:
        return request_id not in self._unconfirmed

    def cancel(self, request_id: str) -> None:
        if self._listeners.pop(request_id, None):
            self._cancelled.append(request_id)
            self._has_mail.set()

    def post(self, notices: dict[str, Notice]) -> None:
        self._leader.post.remote(notices)

    async def run(self, patience_s: float, read: Callable[[dict[str, Notice]], None]) -> None:
        """Carry messages, and raise once the group is dead, broken or silent for `patience_s`."""
        try:
            async with asyncio.TaskGroup() as directions:
                directions.create_task(self._send())
                directions.create_task(self._receive(patience_s, read))
        finally:
            self._leader.dismiss.remote(self._gateway)  # in case it was only slow

    async def _send(self) -> None:
        """One call at a time, so that a cancellation cannot overtake its request."""
        while await self._has_mail.wait():
            self._has_mail.clear()
            requests, self._unsent = self._unsent, []
            cancelled, self._cancelled = self._cancelled, []
            await self._leader.send.remote(self._gateway, requests, cancelled)
            self._unconfirmed.difference_update(request.id for request in requests)

    async def _receive(self, patience_s: float, read: Callable[[dict[str, Notice]], None]) -> None:
        while True:
            async with asyncio.timeout(patience_s):
                mail, self.standing = await self._leader.receive.remote(self._gateway)
            for request_id, output in mail.outputs.items():
                if listener := self._listeners.get(request_id):
                    if output.is_last:
                        del self._listeners[request_id]
                    listener(output)
            for digest, is_cached in mail.cache_changes.items():
                (self.cached.add if is_cached else self.cached.discard)(digest)
            read(mail.notices)
