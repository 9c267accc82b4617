"""A gateway's record of one request, across as many groups as it takes to finish."""

import asyncio
from dataclasses import dataclass, field, replace

from lockstep.cluster.rpc.link import GroupLink
from lockstep.deployments.routing.model_version import ModelVersion
from lockstep.deployments.routing.timeline import Timeline
from lockstep.engine.request import Output, RemotePrefill, Request, fresh_id


@dataclass(eq=False)
class RequestState:
    """A request, its current attempt, and all that is needed to resume it on another group.

    The router only fills `outputs`, so no caller's code ever runs inside it.
    """

    request: Request
    version: ModelVersion
    call_id: str
    outputs: asyncio.Queue[Output] = field(default_factory=asyncio.Queue)
    timeline: Timeline = field(default_factory=Timeline)

    link: GroupLink | None = None
    attempt_id: str = ""
    is_scheduled: bool = False  # whether this attempt has left its group's queue
    strikes: int = 0  # groups that were lost while they ran it, since it last made progress
    was_lost: bool = False  # since it was last sent

    fingerprint: str | None = None  # of the groups that began the reply
    _weight_version: str = ""  # of its latest output
    _final_length: int = 0  # at which the first of them would have ended it
    _generated: list[int] = field(default_factory=list)
    _cached_tokens: int = 0
    _scores_passed_on: int = 0
    _scores_to_skip: int = 0

    @property
    def has_begun(self) -> bool:
        return self.fingerprint is not None

    @property
    def length(self) -> int:
        return len(self.request.prompt) + len(self._generated)

    def can_run_on(self, link: GroupLink) -> bool:
        """Whether the group reads the prompt's tokens alike, or would go on with the same bits."""
        group, serving, adapter = link.info, link.serving, self.request.adapter
        if serving.problem or (adapter and adapter not in serving.known_adapters):
            return False
        if not self.has_begun:
            return self.version.shares_tokens_with(group)
        has_room = group.limits.max_model_len >= self._final_length
        return (
            has_room
            and group.fingerprint == self.fingerprint
            and serving.can_continue(self._weight_version)
        )

    def send_to(self, link: GroupLink, prefill: RemotePrefill | None = None) -> None:
        """Begin an attempt. Each has its own id, so that late outputs of old ones are ignored."""
        self.link, self.attempt_id = link, f"{self.call_id}/{fresh_id()}"
        self.was_lost, self._scores_to_skip = False, self._scores_passed_on
        request = replace(
            self.request,
            id=self.attempt_id,
            generated=self._generated[:],
            weight_version=self._weight_version,
            prefill=prefill,
        )
        if self.has_begun and link.info.limits.final_length(request) != self._final_length:
            limit = {"max_tokens": self._final_length - len(request.prompt)}
            request = replace(request, params=request.params.model_copy(update=limit))
        link.submit(request)

    def note_scheduled(self) -> None:
        assert self.link is not None
        self.is_scheduled = True
        if self.timeline.current == "queue":  # a failover includes computing the prompt again
            self.timeline.enter("prefill", self.link.group_id)

    def put(self, output: Output) -> None:
        """Queue an attempt's output, made to follow on from what came before."""
        assert self.link is not None
        if not self.has_begun:
            group = self.link.info
            self.fingerprint, self._cached_tokens = group.fingerprint, output.cached_tokens
            self._final_length = group.limits.final_length(self.request)
        self._weight_version = (self._weight_version, *output.weight_versions)[-1]
        repeated = min(self._scores_to_skip, len(output.prompt_tokens))
        del output.prompt_tokens[:repeated]
        self._scores_to_skip -= repeated
        self._scores_passed_on += len(output.prompt_tokens)
        self._generated += (token.id for token in output.tokens)
        output.request_id, output.cached_tokens = self.request.id, self._cached_tokens
        if output.tokens or output.prompt_tokens:
            self.strikes = 0
        if output.tokens:
            self.timeline.enter("decode", self.link.group_id)
        self.outputs.put_nowait(output)

    def withdraw(self) -> None:
        if self.link:
            self.link.cancel(self.attempt_id)
        self.link, self.is_scheduled = None, False
