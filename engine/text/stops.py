"""Finds stop strings in a growing text, however it is cut into tokens."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from typing import NamedTuple


class StopFinder:
    """Holds back any text that may turn out to start a stop string."""

    def __init__(self, stops: Sequence[str], include_stop: bool) -> None:
        self.found: str | None = None
        self._stops = sorted(stops)
        self._include_stop = include_stop
        self._held = ""

    def add(self, text: str, may_stop: bool = True) -> str:
        """Return the text now safe to show. The first stop to end wins, then the longest."""
        if not self._stops:
            return text
        seen = self._held + text
        matches = [
            (start + len(stop), start)
            for stop in (self._stops if may_stop else ())
            if (start := seen.find(stop, max(0, len(self._held) - len(stop) + 1))) >= 0
        ]
        if matches:
            end, start = min(matches)
            self.found, self._held = seen[start:end], ""
            return seen[: end if self._include_stop else start]
        safe = next(start for start in range(len(seen) + 1) if self._begins_a_stop(seen[start:]))
        self._held = seen[safe:]
        return seen[:safe]

    def finish(self) -> str:
        held, self._held = self._held, ""
        return held

    def _begins_a_stop(self, text: str) -> bool:
        index = bisect_left(self._stops, text)
        return index < len(self._stops) and self._stops[index].startswith(text)


class StopTail(NamedTuple):
    """As much of a text's end as a stop string could span. Unlike a `StopFinder`, it can branch."""

    stops: Sequence[bytes]
    text_of: Callable[[int], bytes]
    tail: bytes = b""
    has_stop: bool = False  # whether the last token completed one

    def after(self, token: int) -> "StopTail":
        if not self.stops:
            return self
        known, seen = len(self.tail), self.tail + self.text_of(token)
        found = any(seen.find(stop, max(0, known - len(stop) + 1)) >= 0 for stop in self.stops)
        return self._replace(tail=seen[-max(map(len, self.stops)) :], has_stop=found)
