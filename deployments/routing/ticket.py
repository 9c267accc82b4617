"""One request's way through however many groups it takes to finish."""

import secrets
from dataclasses import dataclass, field, replace

from lockstep.cluster.link import GroupLink, Listener
from lockstep.cluster.rank_actor import GroupInfo
from lockstep.deployments.edition import Edition
from lockstep.engine.request import Output, Request


@dataclass(eq=False)
class Ticket:
    request: Request
    edition: Edition
    listener: Listener
    call_id: str

    link: GroupLink | None = None
    attempt_id: str = ""
    strikes: int = 0  # groups that were lost while they had it, since it last made progress
    was_lost: bool = False  # since it was last sent

    _fingerprint: str | None = None  # of the groups that began the reply
    _generated: list[int] = field(default_factory=list)
    _cached_tokens: int = 0
    _scores_passed_on: int = 0
    _scores_to_skip: int = 0

    @property
    def has_begun(self) -> bool:
        return self._fingerprint is not None

    def suits(self, group: GroupInfo) -> bool:
        if self.has_begun:
            return group.fingerprint == self._fingerprint
        return self.edition.shares_tokens_with(group)

    def attempt_on(self, link: GroupLink) -> Request:
        """Each attempt has an id of its own, so that a late output of an old one is ignored."""
        self.link, self.attempt_id = link, f"{self.call_id}/{secrets.token_hex(6)}"
        self.was_lost, self._scores_to_skip = False, self._scores_passed_on
        return replace(self.request, id=self.attempt_id, generated=self._generated[:])

    def record(self, output: Output) -> None:
        """Take note of an attempt's output, and make it follow on from what came before."""
        assert self.link is not None
        if not self.has_begun:
            self._fingerprint, self._cached_tokens = (
                self.link.info.fingerprint,
                output.cached_tokens,
            )
        repeated = min(self._scores_to_skip, len(output.prompt_tokens))
        del output.prompt_tokens[:repeated]
        self._scores_to_skip -= repeated
        self._scores_passed_on += len(output.prompt_tokens)
        self._generated += (token.id for token in output.tokens)
        output.request_id, output.cached_tokens = self.request.id, self._cached_tokens
        if output.tokens or output.prompt_tokens:
            self.strikes = 0

    def recall(self) -> None:
        if self.link:
            self.link.cancel(self.attempt_id)
            self.link = None
