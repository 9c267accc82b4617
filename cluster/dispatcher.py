"""Lets any number of gateways use one engine, each getting the outputs of its own requests."""

import asyncio
import time
from collections import deque
from typing import TYPE_CHECKING, NamedTuple

from lockstep.cluster.mailbox import LONGEST_POLL_S, Mail, Mailbox, Notice
from lockstep.engine.errors import UnavailableError
from lockstep.engine.request import Output, Request
from lockstep.engine.scheduling.scheduler import Load

if TYPE_CHECKING:
    from lockstep.engine.loop import Engine


class Standing(NamedTuple):
    load: Load
    other_gateways_requests: int
    is_draining: bool


class Dispatcher:
    """Lives on one event loop."""

    def __init__(self, engine: "Engine") -> None:
        self.engine = engine
        self._is_draining = False
        self._mailboxes: dict[str, Mailbox] = {}
        self._mailbox_for: dict[str, Mailbox] = {}  # by request
        self._notices: dict[str, Notice] = {}
        self._cached: set[bytes] = set()
        self._cache_changes: deque[tuple[bytes, bool]] = deque()  # filled by the engine's thread
        self._loop = asyncio.get_running_loop()
        engine.watch_cache(lambda *change: self._cache_changes.append(change))
        engine.start(self._deliver)

    def require_working(self) -> None:
        if self.engine.failure is not None:
            raise UnavailableError(f"the engine stopped: {self.engine.failure}")

    def admit(self, gateway: str) -> Standing:
        self.require_working()
        mailbox = self._mailboxes[gateway] = Mailbox()
        mailbox.mail = Mail({}, dict.fromkeys(self._cached, True), dict(self._notices))
        return self._standing(mailbox)

    def send(self, gateway: str, requests: list[Request], cancelled: list[str]) -> None:
        mailbox = self._mailbox_of(gateway)
        for request in requests:
            mailbox.requests.add(request.id)
            self._mailbox_for[request.id] = mailbox
        self.engine.submit(requests)
        self._cancel(mailbox, cancelled)

    async def receive(self, gateway: str) -> tuple[Mail, Standing]:
        mailbox = self._mailbox_of(gateway)
        mail = await mailbox.take()
        self.require_working()  # a broken engine's answers are no answers: others can give them
        return mail, self._standing(mailbox)

    def post(self, notices: dict[str, Notice]) -> None:
        for author, notice in notices.items():
            if author not in self._notices or self._notices[author].serial < notice.serial:
                self._notices[author] = notice
                for mailbox in self._mailboxes.values():
                    mailbox.mail.notices[author] = notice

    def dismiss(self, gateway: str) -> None:
        if mailbox := self._mailboxes.pop(gateway, None):
            self._cancel(mailbox, list(mailbox.requests))

    def dismiss_silent(self, for_s: float) -> None:
        """Cancel the work of gateways that have stopped collecting it."""
        deadline = time.monotonic() - for_s
        for gateway, mailbox in list(self._mailboxes.items()):
            if mailbox.last_visit < deadline:
                self.dismiss(gateway)

    async def drain(self) -> None:
        """Return once the gateways have had time to learn of this, and have all their answers."""
        self._is_draining = True
        while True:
            await asyncio.sleep(2 * LONGEST_POLL_S)
            if not any(box.requests or box.mail.outputs for box in self._mailboxes.values()):
                return

    def _standing(self, mailbox: Mailbox) -> Standing:
        others = len(self._mailbox_for) - len(mailbox.requests)
        return Standing(self.engine.load, others, self._is_draining)

    def _cancel(self, mailbox: Mailbox, request_ids: list[str]) -> None:
        for request_id in request_ids:
            self._mailbox_for.pop(request_id, None)
            mailbox.forget(request_id)
        self.engine.cancel(request_ids)

    def _mailbox_of(self, gateway: str) -> Mailbox:
        self.require_working()
        if gateway not in self._mailboxes:
            raise UnavailableError("the group gave up on this gateway, which had fallen silent")
        return self._mailboxes[gateway]

    def _deliver(self, outputs: list[Output]) -> None:
        self._loop.call_soon_threadsafe(self._sort, outputs)

    def _sort(self, outputs: list[Output]) -> None:
        for output in outputs:
            if mailbox := self._mailbox_for.get(output.request_id):
                mailbox.put(output)
                if output.is_last:
                    del self._mailbox_for[output.request_id]
        while self._cache_changes:
            digest, is_cached = self._cache_changes.popleft()
            (self._cached.add if is_cached else self._cached.discard)(digest)
            for mailbox in self._mailboxes.values():
                mailbox.mail.cache_changes[digest] = is_cached
