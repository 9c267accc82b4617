"""What a request spent its time on, for its log line and its trace."""

import time
from collections.abc import Iterator
from typing import Literal, NamedTuple

PhaseName = Literal["queue", "prefill", "decode", "failover", "migration"]


class Phase(NamedTuple):
    name: PhaseName
    group: str  # that did the work, or that the request had to leave
    start: float  # monotonic seconds
    end: float


class Timeline:
    """A request's phases. Each lasts until the next begins."""

    def __init__(self) -> None:
        self._starts: list[tuple[PhaseName, str, float]] = [("queue", "", time.monotonic())]
        self._end: float | None = None

    @property
    def current(self) -> PhaseName:
        return self._starts[-1][0]

    def enter(self, name: PhaseName, group: str) -> None:
        if self._starts[-1][:2] != (name, group):
            self._starts.append((name, group, time.monotonic()))

    def finish(self) -> None:
        self._end = time.monotonic()

    def __iter__(self) -> Iterator[Phase]:
        ends = [*(start for *_, start in self._starts[1:]), self._end or time.monotonic()]
        return (Phase(*start, end) for start, end in zip(self._starts, ends, strict=True))
