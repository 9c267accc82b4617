"""Admits one model's requests, places them, and resumes those whose group is lost.

Nobody can tell which request killed a group. So one that has lost two groups in a row, with no
progress between, is a suspect. Suspects are tried one at a time: the innocent make progress and are
cleared, and the guilty one loses a third group and is failed.
"""

import asyncio
import random
import time
from functools import partial
from typing import Literal

from lockstep.cluster.link import GroupLink
from lockstep.deployments.config import ModelConfig
from lockstep.deployments.edition import Edition
from lockstep.deployments.routing.choice import choose
from lockstep.deployments.routing.roster import Roster
from lockstep.deployments.routing.ticket import Ticket
from lockstep.deployments.tally import Loss, Tally
from lockstep.engine.errors import GenerationError, OverloadedError, UnavailableError
from lockstep.engine.limits import ModelLimits
from lockstep.engine.request import Output

_SUSPECT_STRIKES = 2
_FATAL_STRIKES = 3
_TICK_S = 0.5


class Router:
    def __init__(self, config: ModelConfig) -> None:
        self.created = int(time.time())
        self.tally = Tally(config.name)
        self.roster = Roster(config, self._welcome, self._mourn, self.tally.read)
        self._tickets: dict[Ticket, None] = {}  # oldest first, as in the next two
        self._unplaced: dict[Ticket, None] = {}
        self._waiting_since: dict[Ticket, float] = {}  # for the first output of an attempt
        self._on_trial: Ticket | None = None
        self._last_placed: Ticket | None = None
        self._callers_awaiting_edition = 0
        self._is_retired = False
        self._clock = asyncio.create_task(self._keep_time())

    @property
    def config(self) -> ModelConfig:
        return self.roster.config

    @property
    def is_ready(self) -> bool:
        return bool(self.roster.ready)

    @property
    def is_healthy(self) -> bool:
        return self.state != "unavailable"

    @property
    def state(self) -> Literal["ready", "asleep", "waking", "unavailable"]:
        """A model that may scale to zero is well with no group, unless something went wrong."""
        if self.is_ready:
            return "ready"
        has_lost_work = any(ticket.was_lost for ticket in self._unplaced)
        if self.config.fewest_replicas or self.roster.problem or has_lost_work:
            return "unavailable"
        return "waking" if self.held or self.roster.starting else "asleep"

    @property
    def held(self) -> int:
        """Requests that wait in this gateway, because no group can take them."""
        return len(self._unplaced) + self._callers_awaiting_edition

    def reconfigure(self, config: ModelConfig) -> None:
        if config != self.config:
            self.roster.config, self.roster.last_edition = config, None

    def retire(self) -> None:
        """Close once the requests in hand have ended."""
        self._is_retired = True

    async def edition(self) -> tuple[Edition, ModelLimits]:
        """With limits that suit any of its groups. Waits if no group has ever been seen."""
        ready = self.roster.ready
        edition = self.roster.editions[random.choice(ready)] if ready else await self._any_edition()
        limits = [link.info.limits for link in ready if edition.shares_tokens_with(link.info)]
        return edition, min(limits, key=lambda each: each.max_model_len, default=edition.limits)

    def admit(self) -> None:
        """Refuse a call if every seat and every place in the queue is taken."""
        ready = self.roster.ready
        seats = sum(link.info.config.max_num_seqs for link in ready)
        if (
            self.held + sum(link.outstanding for link in ready)
            >= seats + self.config.max_queued_requests
        ):
            self.tally.refusals.labels(reason="overloaded").inc()
            raise OverloadedError(
                f"{self.config.name} is busy, and {self.config.max_queued_requests} requests are "
                "waiting already: try again shortly"
            )

    def submit(self, ticket: Ticket) -> None:
        self._tickets[ticket] = None
        self._waiting_since[ticket] = time.monotonic()
        self._place(ticket)

    def cancel(self, ticket: Ticket) -> None:
        ticket.recall()
        for tickets in (self._tickets, self._unplaced, self._waiting_since):
            tickets.pop(ticket, None)
        if ticket is self._last_placed:
            self._last_placed = None

    async def _any_edition(self) -> Edition:
        if self.roster.last_edition is None:
            self.admit()
            self._callers_awaiting_edition += 1
            try:
                async with asyncio.timeout(self.config.queue_timeout):
                    while self.roster.last_edition is None:
                        await asyncio.sleep(_TICK_S)
            except TimeoutError:
                raise self._timed_out() from None
            finally:
                self._callers_awaiting_edition -= 1
        return self.roster.last_edition

    def _place(self, ticket: Ticket) -> None:
        links = [link for link in self.roster.ready if ticket.suits(link.info)]
        is_suspect = ticket.strikes >= _SUSPECT_STRIKES
        if not links or (is_suspect and self._is_trying_a_suspect()):
            self._unplaced[ticket] = None
            return
        self._unplaced.pop(ticket, None)
        if is_suspect:
            self._on_trial = ticket
        if ticket.was_lost:
            self.tally.failovers.inc()

        # The choices of one prompt go together: they share its cache, or one beam search.
        last, self._last_placed = self._last_placed, ticket
        if last and last.link in links and last.request.prompt is ticket.request.prompt:
            link = last.link
        else:
            link = choose(links, ticket.request, self.config.routing)
        link.submit(ticket.attempt_on(link), partial(self._receive, ticket))

    def _is_trying_a_suspect(self) -> bool:
        ticket = self._on_trial
        return bool(ticket and ticket.link and ticket.strikes >= _SUSPECT_STRIKES)

    def _receive(self, ticket: Ticket, output: Output) -> None:
        self._waiting_since.pop(ticket, None)
        ticket.record(output)
        if output.is_last:
            self.cancel(ticket)
        ticket.listener(output)

    def _fail(self, ticket: Ticket, error: Exception) -> None:
        self.cancel(ticket)
        ticket.listener(Output(ticket.request.id, error=error))

    def _welcome(self, newcomer: GroupLink) -> None:
        """It takes the requests that are held, and a share of those queued in other groups."""
        self.tally.brief(newcomer)
        for ticket in list(self._unplaced):
            self._place(ticket)
        for ticket in reversed(self._waiting_since):
            link = ticket.link
            is_behind = link and link.is_full and link.outstanding > newcomer.outstanding + 1
            if is_behind and not ticket.strikes and ticket.suits(newcomer.info):
                ticket.recall()
                newcomer.submit(ticket.attempt_on(newcomer), partial(self._receive, ticket))

    def _mourn(self, lost: GroupLink) -> None:
        if stranded := [ticket for ticket in self._tickets if ticket.link is lost]:
            self.tally.losses.append(Loss(time.time(), lost.group_id, len(stranded)))
        for ticket in stranded:
            if lost.has_delivered(ticket.attempt_id):
                ticket.was_lost = True
                ticket.strikes += 1
            ticket.link = None
            if ticket.strikes >= _FATAL_STRIKES:
                self.tally.refusals.labels(reason="fatal").inc()
                cause = f"{_FATAL_STRIKES} replica groups in a row died while running this request"
                self._fail(ticket, GenerationError(f"{cause}, so it was not tried again"))
            else:
                self._waiting_since.setdefault(ticket, time.monotonic())
                self._place(ticket)

    async def _keep_time(self) -> None:
        while self._tickets or not self._is_retired:
            await asyncio.sleep(_TICK_S)
            self._expire()
            if self.is_ready:
                for ticket in list(self._unplaced):  # suspects, whose turn may have come
                    self._place(ticket)
            self.roster.set_wanted(self.held > 0)
            self.tally.publish(self.roster.editions)
        self.roster.close()

    def _expire(self) -> None:
        deadline = time.monotonic() - self.config.queue_timeout
        for ticket in [ticket for ticket, since in self._waiting_since.items() if since < deadline]:
            self._fail(ticket, self._timed_out())

    def _timed_out(self) -> UnavailableError:
        self.tally.refusals.labels(reason="deadline").inc()
        return UnavailableError(
            f"no replica of {self.config.name} took up this request within its queue_timeout of "
            f"{self.config.queue_timeout:g} s"
        )
