"""Lets any number of gateways use one engine, each getting the outputs of its own requests."""

import asyncio
from collections import deque
from typing import TYPE_CHECKING

from lockstep.cluster.mailbox import Mailbox
from lockstep.cluster.messages import LONGEST_SILENCE_S, Mail, Notice, Order, Receipt, Standing
from lockstep.cluster.wire import Wire
from lockstep.engine.errors import UnavailableError
from lockstep.engine.request import Output

if TYPE_CHECKING:
    from lockstep.engine.loop import Engine


class Dispatcher:
    """Lives on one event loop."""

    def __init__(self, engine: "Engine") -> None:
        self.engine = engine
        self._is_draining = False
        self._mailboxes: set[Mailbox] = set()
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

    async def attend(self, gateway: Wire, patience_s: float) -> None:
        """Serve a gateway until it goes or falls silent, and then cancel its work."""
        mailbox = Mailbox()
        mailbox.mail = Mail({}, dict.fromkeys(self._cached, True), dict(self._notices))
        self._mailboxes.add(mailbox)
        try:
            await gateway.send(self._standing(mailbox))
            async with asyncio.TaskGroup() as directions:
                directions.create_task(self._take_orders(gateway, mailbox, patience_s))
                directions.create_task(self._send_mail(gateway, mailbox))
        except* (OSError, UnavailableError):
            pass
        finally:
            self._mailboxes.remove(mailbox)
            self._cancel(mailbox, list(mailbox.requests))
            gateway.close()

    async def drain(self) -> None:
        """Return once the gateways have had time to learn of this, and have all their answers."""
        self._is_draining = True
        await asyncio.sleep(2 * LONGEST_SILENCE_S)
        while any(box.requests or box.mail.outputs for box in self._mailboxes):
            await asyncio.sleep(LONGEST_SILENCE_S)
        await asyncio.sleep(LONGEST_SILENCE_S)  # the last answer may be on its way

    async def _take_orders(self, gateway: Wire, mailbox: Mailbox, patience_s: float) -> None:
        while True:
            async with asyncio.timeout(patience_s):
                order: Order = await gateway.receive()
                self.require_working()
                if request_ids := [request.id for request in order.requests]:
                    await gateway.send(Receipt(request_ids))
            if order.requests:
                mailbox.requests.update(request_ids)
                self._mailbox_for |= dict.fromkeys(request_ids, mailbox)
                self.engine.submit(order.requests)
            self._cancel(mailbox, order.cancelled)
            self._post(order.notices)

    async def _send_mail(self, gateway: Wire, mailbox: Mailbox) -> None:
        while True:
            mail = await mailbox.take()
            self.require_working()  # a broken engine's answers are no answers: others can give them
            await gateway.send((mail, self._standing(mailbox)))

    def _post(self, notices: dict[str, Notice]) -> None:
        for author, notice in notices.items():
            if author not in self._notices or self._notices[author].serial < notice.serial:
                self._notices[author] = notice
                for mailbox in self._mailboxes:
                    mailbox.mail.notices[author] = notice

    def _standing(self, mailbox: Mailbox) -> Standing:
        others = len(self._mailbox_for) - len(mailbox.requests)
        return Standing(self.engine.load, others, self._is_draining)

    def _cancel(self, mailbox: Mailbox, request_ids: list[str]) -> None:
        for request_id in request_ids:
            self._mailbox_for.pop(request_id, None)
            mailbox.forget(request_id)
        if request_ids:
            self.engine.cancel(request_ids)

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
            for mailbox in self._mailboxes:
                mailbox.mail.cache_changes[digest] = is_cached
