"""Admits one model's requests, places them, and resumes those whose group is lost or stalls.

Nobody can tell which request killed a group. So a request gets a strike for each group that is lost
while running it, and loses its strikes when it makes progress. With two it is a suspect. Suspects
run one at a time, on trial: one that makes progress is cleared, and a third strike fails it.
"""

import asyncio
import logging
import random
import time
from collections import Counter
from collections.abc import Callable, Iterable
from itertools import chain
from operator import attrgetter
from typing import Literal

from prometheus_client import Metric

from lockstep.cluster.rpc.link import GroupLink
from lockstep.cluster.rpc.messages import PREFILL_PREFIX, OutputBatch, Scheduled
from lockstep.deployments.background import BackgroundTasks
from lockstep.deployments.config import ModelConfig
from lockstep.deployments.routing.directory import Directory, Problem
from lockstep.deployments.routing.metrics import ModelMetrics
from lockstep.deployments.routing.model_version import ModelVersion
from lockstep.deployments.routing.policy import choose, choose_prefiller, shortlist
from lockstep.deployments.routing.replica_set import ReplicaSet
from lockstep.deployments.routing.request_state import RequestState
from lockstep.engine.errors import GenerationError, OverloadedError, RequestError, UnavailableError
from lockstep.engine.limits import ModelLimits
from lockstep.engine.request import Output

logger = logging.getLogger(__name__)

_SUSPECT_STRIKES = 2
_FATAL_STRIKES = 3
_TICK_S = 0.5
_GOSSIP_S = 0.5


class Router:
    """One gateway's router for one model. It observes the model's `ReplicaSet`."""

    def __init__(self, config: ModelConfig, directory: Directory, tasks: BackgroundTasks) -> None:
        self.created = int(time.time())
        self.metrics = ModelMetrics(config.name)
        self.replicas = ReplicaSet(config, directory, tasks, self)
        # A request is in one of the next three, each of which has the oldest first.
        self._placed: dict[str, RequestState] = {}  # by attempt
        self._unplaced: dict[RequestState, None] = {}
        self._suspects: dict[RequestState, None] = {}
        self._waiting_since: dict[RequestState, float] = {}  # for an attempt to be scheduled
        self._on_trial: RequestState | None = None
        self._last_placed: RequestState | None = None
        self._waiting_callers = 0
        self._is_retired = False
        self._gossip = tasks.start("metrics gossip", self._publish)
        tasks.start("queue timer", self._expire_waiting)

    @property
    def config(self) -> ModelConfig:
        return self.replicas.config

    @property
    def is_ready(self) -> bool:
        return any(not link.serving.problem for link in self.replicas.ready)

    @property
    def is_healthy(self) -> bool:
        return self.availability != "unavailable"

    @property
    def availability(self) -> Literal["ready", "asleep", "waking", "unavailable"]:
        """The model's state in `/cluster`. Only one that may scale to zero sleeps or wakes."""
        if self.is_ready:
            return "ready"
        has_lost_work = self._suspects or any(state.was_lost for state in self._unplaced)
        if self.config.fewest_replicas or self.replicas.problem or has_lost_work:
            return "unavailable"
        is_starting = any(not it.startswith(PREFILL_PREFIX) for it in self.replicas.starting)
        return "waking" if self.held or is_starting else "asleep"

    @property
    def held(self) -> int:
        """Requests that wait in this gateway, because no group can take them."""
        return len(self._unplaced) + len(self._suspects) + self._waiting_callers

    @property
    def max_model_len(self) -> int | None:
        """The context that any of its groups can take, if one has been seen with these settings."""
        last = self.replicas.last_version
        lengths = (link.info.limits.max_model_len for link in self.replicas.ready)
        return min(lengths, default=last.limits.max_model_len if last else None)

    @property
    def adapter_names(self) -> list[str]:
        if not self.config.enable_lora:
            return []
        has_heard = self.replicas.last_version is not None
        return list(self.replicas.serving.adapters if has_heard else self.config.lora_modules)

    def totals(self) -> Iterable[Metric]:
        """The model's counters and histograms, which must never be seen to fall.

        So what is shown is first passed on, to outlast this gateway, and a new gateway shows none
        while there may be a group that knows of more.
        """
        self.metrics.publish(list(self.replicas.versions))
        is_known = self.metrics.has_heard or self.replicas.has_found_none
        return self.metrics.families() if is_known else ()

    def retire(self) -> None:
        """Close once the requests in hand have ended."""
        self._is_retired = True

    async def choose_version(self) -> tuple[ModelVersion, ModelLimits]:
        """A version for a new call, and limits that all its groups meet. May wait for a group."""
        ready = self.replicas.ready
        version = (
            self.replicas.versions[random.choice(ready)]
            if ready
            else await self._wait_for_version()
        )
        versions = self.replicas.versions
        limits = [
            link.info.limits
            for link in ready
            if versions[link] is version or version.shares_tokens_with(link.info)
        ]
        return version, min(limits, key=attrgetter("max_model_len"), default=version.limits)

    async def ready_groups(self) -> list[GroupLink]:
        """At least one. May wait for it."""
        await self._wait_for(lambda: bool(self.replicas.ready))
        return self.replicas.ready

    async def changeable_groups(self) -> list[GroupLink]:
        """The `ready_groups`, and those that prefill for them."""
        return [*await self.ready_groups(), *self.replicas.prefillers]

    def admit(self, key_name: str = "") -> None:
        """Refuse a call if the model cannot start, or all slots and the queue are full.

        A named key with less than its share may overfill the queue, up to twice its length.
        """
        if refusal := self._refusal():
            raise refusal
        ready, limit = self.replicas.ready, self.config.max_queued_requests
        queued = self.held + sum(link.outstanding - link.info.max_num_seqs for link in ready)
        if queued >= limit and (queued >= 2 * limit or not self._is_below_share(key_name)):
            self.metrics.refusals.labels(reason="overloaded").inc()
            raise OverloadedError(
                f"{self.config.name} is busy, and {limit} requests are waiting already: "
                "try again shortly"
            )

    def submit(self, state: RequestState) -> None:
        self._waiting_since[state] = time.monotonic()
        self._place(state)

    def cancel(self, state: RequestState) -> None:
        """Stop a request and forget it. It may have ended already."""
        self._withdraw(state)
        for states in (self._unplaced, self._suspects, self._waiting_since):
            states.pop(state, None)
        if state is self._last_placed:
            self._last_placed = None
        if state is self._on_trial:
            self._try_next_suspect()

    # What the replica set reports.

    def on_replica_added(self, added: GroupLink) -> None:
        """Give a new group the held requests, and a share of those queued in other groups."""
        added.send_reports(self.metrics.gossip.reports)
        self._place_held()
        for state in list(reversed(self._waiting_since)):
            link = state.link
            is_behind = link and link.is_full and link.outstanding > added.outstanding + 1
            if is_behind and not state.strikes and added in self._links_for(state):
                self._withdraw(state)
                self._send(state, added)
        self.on_stall()

    def on_replica_lost(self, link: GroupLink, has_failed: bool) -> None:
        stranded = [state for state in self._placed.values() if state.link is link]
        if has_failed or stranded:
            self.metrics.record_loss(link.group_id, len(stranded))
        self._resume(link, stranded)

    def on_stall(self) -> None:
        """Move the requests of stalled groups, if others can take them.

        A stall may pass, so it gives no third strike: the suspect on trial stays where it is.
        """
        for link in [link for link in self.replicas.versions if link.is_stalled]:
            movable = [
                state
                for state in self._placed.values()
                if state.link is link and state is not self._on_trial
                if any(not other.is_stalled for other in self._links_for(state))
            ]
            if movable:
                logger.warning(
                    "Group %s of %s has stalled: its requests move", link.group_id, self.config.name
                )
                self.metrics.record_loss(link.group_id, len(movable))
                self._resume(link, movable)
        self._move_from_draining()

    def on_message(self, message: OutputBatch | Scheduled) -> None:
        if isinstance(message, Scheduled):
            for state in filter(None, map(self._placed.get, message.request_ids)):
                state.note_scheduled()
                self._waiting_since.pop(state, None)
            return
        self.metrics.hear(message.reports)
        if message.serving:
            self._place_held()
        for output in message.outputs:
            if answered := self._placed.get(output.request_id):
                answered.put(output)
                if output.is_last:
                    self.cancel(answered)
        if self._on_trial and not self._on_trial.strikes:
            self._try_next_suspect()

    # Placing.

    def _links_for(
        self, state: RequestState, among: list[GroupLink] | None = None
    ) -> list[GroupLink]:
        links = list(filter(state.can_run_on, self.replicas.ready if among is None else among))
        if self.config.changes_at_run_time and not state.has_begun:  # none that has yet to catch up
            latest = self.replicas.serving.generation
            links = [link for link in links if link.serving.generation == latest]
        return [link for link in links if not link.is_stalled] or links

    def _place(self, state: RequestState) -> None:
        # The choices of one prompt go together: they share its cache, or one beam search.
        last, ready = self._last_placed, self.replicas.ready
        sibling = last.link if last and last.request.prompt is state.request.prompt else None
        few = [sibling] if sibling and sibling in ready else shortlist(ready, state.request)
        links = self._links_for(state, few)
        if all(link.is_stalled or (link.is_full and link is not sibling) for link in links):
            links = self._links_for(state)
        if not links:
            self._unplaced[state] = None
            return
        self._unplaced.pop(state, None)
        self._last_placed, routing = state, self.config.routing
        self._send(
            state,
            sibling if sibling and sibling in links else choose(links, state.request, routing),
        )

    def _place_held(self) -> None:
        for state in list(self._unplaced):
            self._place(state)
        if not self._on_trial:
            self._try_next_suspect()

    def _move_from_draining(self) -> None:
        """Hands on the requests of groups that are being removed, as far as others have room."""
        if not (draining := {it for it in self.replicas.versions if it.status.is_draining}):
            return
        for state in [each for each in self._placed.values() if each.link in draining]:
            has_room = any(not (it.is_full or it.is_stalled) for it in self._links_for(state))
            if has_room and state is not self._on_trial:
                self.metrics.migrations.inc()
                if state.link and state.is_scheduled:
                    state.timeline.enter("migration", state.link.group_id)
                self._withdraw(state)
                self._waiting_since.setdefault(state, time.monotonic())
                self._place(state)

    def _try_next_suspect(self) -> None:
        self._on_trial = state = next(filter(self._links_for, self._suspects), None)
        if state:
            del self._suspects[state]
            self._place(state)

    def _send(self, state: RequestState, link: GroupLink) -> None:
        self.metrics.failovers.inc(state.was_lost)
        logger.debug("Request %s goes to group %s", state.call_id, link.group_id)
        config, prefill = self.config, None
        if config.prefill_replicas and state.length >= config.prefill_threshold:
            prefill = choose_prefiller(self.replicas.prefillers, link, state.request, config)
        try:
            state.send_to(link, prefill)
        except RequestError as error:
            self._fail(state, error)
        else:
            self._placed[state.attempt_id] = state

    def _withdraw(self, state: RequestState) -> None:
        self._placed.pop(state.attempt_id, None)
        state.withdraw()

    def _resume(self, link: GroupLink, stranded: list[RequestState]) -> None:
        """Place again the requests of a group that is lost or stalled, and count their strikes."""
        if self._on_trial in stranded:
            self._on_trial = None
        # The choices of a prompt share the blame, or each would kill its own three groups.
        blamed = {id(state.request.prompt) for state in stranded if state.is_scheduled}
        for state in stranded:
            state.was_lost = True
            state.timeline.enter("failover", link.group_id)
            state.strikes += id(state.request.prompt) in blamed
            self._withdraw(state)
            self._waiting_since.setdefault(state, time.monotonic())
            if state.strikes >= _FATAL_STRIKES:
                self.metrics.refusals.labels(reason="fatal").inc()
                cause = f"{_FATAL_STRIKES} replica groups in a row died while running this request"
                self._fail(state, GenerationError(f"{cause}, so it was not tried again"))
            elif state.strikes >= _SUSPECT_STRIKES:
                self._suspects[state] = None
            else:
                self._unplaced[state] = None
        self._place_held()

    def _fail(self, state: RequestState, error: Exception) -> None:
        self.cancel(state)
        state.outputs.put_nowait(Output(state.request.id, error=error))

    # Waiting.

    def _is_below_share(self, key_name: str) -> bool:
        """Whether it has fewer requests in this gateway than the mean of the keys that have any."""
        states = chain(self._placed.values(), self._unplaced, self._suspects)
        counts = Counter(state.request.key_name for state in states)
        if not (own := counts[key_name]):
            return bool(key_name or counts)
        return own * len(counts) < counts.total()

    async def _wait_for_version(self) -> ModelVersion:
        await self._wait_for(lambda: self.replicas.last_version is not None)
        assert self.replicas.last_version
        return self.replicas.last_version

    async def _wait_for(self, condition: Callable[[], bool]) -> None:
        """The caller counts as a held request, which wakes the model."""
        if condition():
            return
        self.admit()
        self._waiting_callers += 1
        try:
            async with asyncio.timeout(self.config.queue_timeout):
                while not condition():
                    if refusal := self._refusal():
                        raise refusal
                    await asyncio.sleep(_TICK_S)
        except TimeoutError:
            raise self._timed_out() from None
        finally:
            self._waiting_callers -= 1

    async def _expire_waiting(self) -> None:
        """Fail requests that wait too long, or in vain. Closes the router once it is retired."""
        while self._placed or self.held or not self._is_retired:
            await asyncio.sleep(_TICK_S)
            self._move_from_draining()
            deadline = time.monotonic() - self.config.queue_timeout
            for state in [each for each, since in self._waiting_since.items() if since < deadline]:
                self._fail(state, self._timed_out())
            # A reply that has begun waits on: a group that can finish it may yet come back.
            for state in [each for each in self._unplaced if not each.has_begun]:
                if not (refusal := self._refusal()):
                    break
                self._fail(state, refusal)
        self._gossip.cancel()
        self.replicas.close()

    async def _publish(self) -> None:
        while True:
            await asyncio.sleep(_GOSSIP_S)
            self.metrics.publish(list(self.replicas.versions))

    def _refusal(self) -> UnavailableError | None:
        if not ((problem := self.replicas.problem) and problem.is_final):
            return None
        self.metrics.refusals.labels(reason="unavailable").inc()
        return UnavailableError(f"{self.config.name} cannot start: {problem.cause}")

    def _timed_out(self) -> UnavailableError:
        self.metrics.refusals.labels(reason="deadline").inc()
        problem = self.replicas.problem or (self.replicas.serving.pause and Problem("it is paused"))
        return UnavailableError(
            f"no replica of {self.config.name} took up this request within its queue_timeout of "
            f"{self.config.queue_timeout:g} s" + (f": {problem.cause}" if problem else "")
        )
