"""Lets any number of gateways use one engine, each getting the outputs of its own requests."""

import asyncio
import time
from typing import TYPE_CHECKING

from lockstep.cluster.mailbox import Mailbox
from lockstep.engine.errors import UnavailableError
from lockstep.engine.request import Output, Request

if TYPE_CHECKING:
    from lockstep.engine.loop import Engine

_ABANDONED_AFTER_S = 60.0


class Dispatcher:
    """Lives on one event loop."""

    def __init__(self, engine: "Engine") -> None:
        self.engine = engine
        self._mailboxes: dict[str, Mailbox] = {}
        self._gateway_of: dict[str, str] = {}
        self._loop = asyncio.get_running_loop()
        engine.start(self._deliver)

    def require_working(self) -> None:
        if self.engine.failure is not None:
            raise UnavailableError(f"the engine stopped: {self.engine.failure}")

    def admit(self, gateway: str) -> None:
        self.require_working()
        self._mailboxes[gateway] = Mailbox()

    def send(self, gateway: str, requests: list[Request], cancelled: list[str]) -> None:
        mailbox = self._mailbox_of(gateway)
        self._gateway_of |= {request.id: gateway for request in requests}
        for request_id in cancelled:
            self._gateway_of.pop(request_id, None)
            mailbox.forget(request_id)
        self.engine.submit(requests)
        self.engine.cancel(cancelled)

    async def receive(self, gateway: str) -> list[Output]:
        return await self._mailbox_of(gateway).take()

    def drop_abandoned(self) -> None:
        """Cancel the work of gateways that have stopped collecting it."""
        deadline = time.monotonic() - _ABANDONED_AFTER_S
        for gateway, mailbox in list(self._mailboxes.items()):
            if mailbox.last_visit < deadline:
                orphans = [key for key, owner in self._gateway_of.items() if owner == gateway]
                self.send(gateway, [], orphans)
                del self._mailboxes[gateway]

    def _mailbox_of(self, gateway: str) -> Mailbox:
        self.require_working()
        if gateway not in self._mailboxes:
            raise UnavailableError("the group gave up on this gateway, which had fallen silent")
        return self._mailboxes[gateway]

    def _deliver(self, outputs: list[Output]) -> None:
        self._loop.call_soon_threadsafe(self._sort, outputs)

    def _sort(self, outputs: list[Output]) -> None:
        for output in outputs:
            if gateway := self._gateway_of.get(output.request_id):
                self._mailboxes[gateway].put(output)
                if output.is_last:
                    del self._gateway_of[output.request_id]
