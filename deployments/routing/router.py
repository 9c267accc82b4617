"""Admits one model's requests, places them, and resumes those whose group is lost or stalls.

Nobody can tell which request killed a group. So one that was running in two lost groups in a row,
with no progress between, is a suspect. Suspects are tried one at a time: the innocent make progress
and are cleared, and the guilty one loses a third group and is failed.
"""

import asyncio
import logging
import random
import time
from typing import Literal

from lockstep.cluster.rpc.link import GroupLink
from lockstep.cluster.rpc.messages import Mail, Scheduled
from lockstep.deployments.background import BackgroundTasks
from lockstep.deployments.config import ModelConfig
from lockstep.deployments.routing.metrics import Tally
from lockstep.deployments.routing.model_version import Edition
from lockstep.deployments.routing.policy import choose
from lockstep.deployments.routing.replica_set import Roster
from lockstep.deployments.routing.request_state import Ticket
from lockstep.deployments.serve.directory import Directory
from lockstep.engine.errors import GenerationError, OverloadedError, RequestError, UnavailableError
from lockstep.engine.limits import ModelLimits
from lockstep.engine.request import Output

logger = logging.getLogger(__name__)

_SUSPECT_STRIKES = 2
_FATAL_STRIKES = 3
_TICK_S = 0.5
_GOSSIP_S = 0.5


class Router:
    def __init__(self, config: ModelConfig, directory: Directory, tasks: BackgroundTasks) -> None:
        self.created = int(time.time())
        self.tally = Tally(config.name)
        self.roster = Roster(config, directory, tasks, self)
        # A ticket is in one of the next three, each of which has the oldest first.
        self._placed: dict[str, Ticket] = {}  # by attempt
        self._unplaced: dict[Ticket, None] = {}
        self._suspects: dict[Ticket, None] = {}
        self._waiting_since: dict[Ticket, float] = {}  # for an attempt to be scheduled
        self._on_trial: Ticket | None = None
        self._last_placed: Ticket | None = None
        self._callers_awaiting_edition = 0
        self._is_retired = False
        self._gossip = tasks.start("metrics gossip", self._publish)
        tasks.start("queue timer", self._keep_time)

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
        has_lost_work = self._suspects or any(ticket.was_lost for ticket in self._unplaced)
        if self.config.fewest_replicas or self.roster.problem or has_lost_work:
            return "unavailable"
        return "waking" if self.held or self.roster.starting else "asleep"

    @property
    def held(self) -> int:
        """Requests that wait in this gateway, because no group can take them."""
        return len(self._unplaced) + len(self._suspects) + self._callers_awaiting_edition

    @property
    def max_model_len(self) -> int | None:
        """The context that any of its groups can take, if one has been seen with these settings."""
        last = self.roster.last_edition
        lengths = (link.info.limits.max_model_len for link in self.roster.ready)
        return min(lengths, default=last.limits.max_model_len if last else None)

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
        """Refuse a call if the model cannot start, or all seats and the queue are full."""
        if refusal := self._refusal():
            raise refusal
        ready = self.roster.ready
        seats = sum(link.info.max_num_seqs for link in ready)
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
        self._waiting_since[ticket] = time.monotonic()
        self._place(ticket)

    def cancel(self, ticket: Ticket) -> None:
        """Does nothing to a ticket that has ended."""
        self._recall(ticket)
        for tickets in (self._unplaced, self._suspects, self._waiting_since):
            tickets.pop(ticket, None)
        if ticket is self._last_placed:
            self._last_placed = None
        if ticket is self._on_trial:
            self._try_next_suspect()

    # What the roster reports.

    def on_join(self, newcomer: GroupLink) -> None:
        """It takes the requests that are held, and a share of those queued in other groups."""
        self.tally.brief(newcomer)
        self._place_held()
        for ticket in list(reversed(self._waiting_since)):
            link = ticket.link
            is_behind = link and link.is_full and link.outstanding > newcomer.outstanding + 1
            if is_behind and not ticket.strikes and newcomer in self._links_for(ticket):
                self._recall(ticket)
                self._send(ticket, newcomer)
        self.on_stall()

    def on_loss(self, link: GroupLink) -> None:
        self._resume(link, [ticket for ticket in self._placed.values() if ticket.link is link])

    def on_stall(self) -> None:
        """Requests leave a stalled group if another can take them.

        A stall may be innocent, so it gives no last strike: a suspect waits for the outcome.
        """
        for link in [link for link in self.roster.editions if link.is_stalled]:
            movable = [
                ticket
                for ticket in self._placed.values()
                if ticket.link is link and ticket is not self._on_trial
                if any(not other.is_stalled for other in self._links_for(ticket))
            ]
            if movable:
                logger.warning(
                    "Group %s of %s has stalled: its requests move", link.group_id, self.config.name
                )
                self._resume(link, movable)

    def on_message(self, message: Mail | Scheduled) -> None:
        if isinstance(message, Scheduled):
            for ticket in filter(None, map(self._placed.get, message.request_ids)):
                ticket.is_scheduled = True
                self._waiting_since.pop(ticket, None)
            return
        self.tally.gossip.merge(message.reports)
        for output in message.outputs:
            if answered := self._placed.get(output.request_id):
                answered.put(output)
                if output.is_last:
                    self.cancel(answered)
        if self._on_trial and not self._on_trial.strikes:
            self._try_next_suspect()

    # Placing.

    def _links_for(self, ticket: Ticket) -> list[GroupLink]:
        links = [link for link in self.roster.ready if ticket.suits(link.info)]
        return [link for link in links if not link.is_stalled] or links

    def _place(self, ticket: Ticket) -> None:
        if not (links := self._links_for(ticket)):
            self._unplaced[ticket] = None
            return
        self._unplaced.pop(ticket, None)
        # The choices of one prompt go together: they share its cache, or one beam search.
        last, self._last_placed = self._last_placed, ticket
        if last and last.link in links and last.request.prompt is ticket.request.prompt:
            self._send(ticket, last.link)
        else:
            self._send(ticket, choose(links, ticket.request, self.config.routing))

    def _place_held(self) -> None:
        for ticket in list(self._unplaced):
            self._place(ticket)
        if not self._on_trial:
            self._try_next_suspect()

    def _try_next_suspect(self) -> None:
        self._on_trial = ticket = next(filter(self._links_for, self._suspects), None)
        if ticket:
            del self._suspects[ticket]
            self._place(ticket)

    def _send(self, ticket: Ticket, link: GroupLink) -> None:
        self.tally.failovers.inc(ticket.was_lost)
        try:
            ticket.send_to(link)
        except RequestError as error:
            self._fail(ticket, error)
        else:
            self._placed[ticket.attempt_id] = ticket

    def _recall(self, ticket: Ticket) -> None:
        self._placed.pop(ticket.attempt_id, None)
        ticket.recall()

    def _resume(self, link: GroupLink, stranded: list[Ticket]) -> None:
        if stranded:
            self.tally.record_loss(link.group_id, len(stranded))
        if self._on_trial in stranded:
            self._on_trial = None
        # The choices of a prompt share the blame, or each would kill its own three groups.
        blamed = {id(ticket.request.prompt) for ticket in stranded if ticket.is_scheduled}
        for ticket in stranded:
            ticket.was_lost = True
            ticket.strikes += id(ticket.request.prompt) in blamed
            self._recall(ticket)
            self._waiting_since.setdefault(ticket, time.monotonic())
            if ticket.strikes >= _FATAL_STRIKES:
                self.tally.refusals.labels(reason="fatal").inc()
                cause = f"{_FATAL_STRIKES} replica groups in a row died while running this request"
                self._fail(ticket, GenerationError(f"{cause}, so it was not tried again"))
            elif ticket.strikes >= _SUSPECT_STRIKES:
                self._suspects[ticket] = None
            else:
                self._unplaced[ticket] = None
        self._place_held()

    def _fail(self, ticket: Ticket, error: Exception) -> None:
        self.cancel(ticket)
        ticket.outputs.put_nowait(Output(ticket.request.id, error=error))

    # Waiting.

    async def _any_edition(self) -> Edition:
        if self.roster.last_edition is None:
            self.admit()
            self._callers_awaiting_edition += 1
            try:
                async with asyncio.timeout(self.config.queue_timeout):
                    while self.roster.last_edition is None:
                        if refusal := self._refusal():
                            raise refusal
                        await asyncio.sleep(_TICK_S)
            except TimeoutError:
                raise self._timed_out() from None
            finally:
                self._callers_awaiting_edition -= 1
        return self.roster.last_edition

    async def _keep_time(self) -> None:
        while self._placed or self.held or not self._is_retired:
            await asyncio.sleep(_TICK_S)
            deadline = time.monotonic() - self.config.queue_timeout
            for ticket in [each for each, since in self._waiting_since.items() if since < deadline]:
                self._fail(ticket, self._timed_out())
            # A reply that has begun waits on: a group that can finish it may yet come back.
            for ticket in [each for each in self._unplaced if not each.has_begun]:
                if not (refusal := self._refusal()):
                    break
                self._fail(ticket, refusal)
        self._gossip.cancel()
        self.roster.close()

    async def _publish(self) -> None:
        while True:
            await asyncio.sleep(_GOSSIP_S)
            self.tally.publish(list(self.roster.editions))

    def _refusal(self) -> UnavailableError | None:
        if not ((problem := self.roster.problem) and problem.is_final):
            return None
        self.tally.refusals.labels(reason="unavailable").inc()
        return UnavailableError(f"{self.config.name} cannot start: {problem.cause}")

    def _timed_out(self) -> UnavailableError:
        self.tally.refusals.labels(reason="deadline").inc()
        problem = self.roster.problem
        return UnavailableError(
            f"no replica of {self.config.name} took up this request within its queue_timeout of "
            f"{self.config.queue_timeout:g} s" + (f": {problem.cause}" if problem else "")
        )
