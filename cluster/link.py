"""A gateway's line to one replica group. All its requests share one message in each direction."""

import asyncio
import secrets
from collections.abc import Callable
from typing import Any

import ray

from lockstep.cluster.placement import leader_name
from lockstep.cluster.rank_actor import GroupInfo
from lockstep.engine.errors import UnavailableError
from lockstep.engine.request import Output, Request
from lockstep.engine.scheduling.scheduler import Load

Listener = Callable[[Output], None]


class GroupLink:
    def __init__(self, group_id: str, leader: Any, gateway: str, info: GroupInfo) -> None:
        self.group_id = group_id
        self.info = info
        self._leader = leader
        self._gateway = gateway
        self._listeners: dict[str, Listener] = {}
        self._unsent: list[Request] = []
        self._cancelled: list[str] = []
        self._has_mail = asyncio.Event()
        self._loss: UnavailableError | None = None

    @classmethod
    async def open(cls, model: str, group_id: str) -> "GroupLink":
        """Waits until the group can answer."""
        leader = await asyncio.to_thread(ray.get_actor, leader_name(model, group_id))
        gateway = secrets.token_hex(8)
        return cls(group_id, leader, gateway, await leader.admit.remote(gateway))

    @property
    def outstanding(self) -> int:
        return len(self._listeners)

    def submit(self, request: Request, listener: Listener) -> None:
        if self._loss:
            raise self._loss
        self._listeners[request.id] = listener
        self._unsent.append(request)
        self._has_mail.set()

    def cancel(self, request_id: str) -> None:
        if self._listeners.pop(request_id, None):
            self._cancelled.append(request_id)
            self._has_mail.set()

    async def load(self) -> Load:
        load: Load = await self._leader.load.remote()
        return load

    async def run(self) -> None:
        """Carry messages until the group is lost, and then fail its requests."""
        try:
            async with asyncio.TaskGroup() as directions:
                directions.create_task(self._send())
                directions.create_task(self._receive())
        finally:
            self._loss = UnavailableError("the replica group serving this request was lost")
            for request_id in list(self._listeners):
                self._listeners.pop(request_id)(Output(request_id, error=self._loss))

    async def _send(self) -> None:
        """One call at a time, so that a cancellation cannot overtake its request."""
        while await self._has_mail.wait():
            self._has_mail.clear()
            requests, self._unsent = self._unsent, []
            cancelled, self._cancelled = self._cancelled, []
            await self._leader.send.remote(self._gateway, requests, cancelled)

    async def _receive(self) -> None:
        while True:
            for output in await self._leader.receive.remote(self._gateway):
                if listener := self._listeners.get(output.request_id):
                    if output.is_last:
                        del self._listeners[output.request_id]
                    listener(output)
