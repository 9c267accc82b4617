"""Finds stop strings in a growing text, however it is cut into tokens."""

from collections.abc import Callable, Sequence
from copy import copy
from weakref import WeakValueDictionary

from lockstep.engine.text.phrases import PhraseMatcher

# The choices of a call explore one automaton between them.
_MATCHERS_IN_USE: WeakValueDictionary[tuple[str, ...], PhraseMatcher[str]] = WeakValueDictionary()


class StopFinder:
    """Follows one reply's text, and holds back any that may turn out to start a stop string."""

    def __init__(self, stops: Sequence[str], include_stop: bool) -> None:
        self.found: str | None = None
        key = tuple(stops)
        self._matcher = _MATCHERS_IN_USE.get(key) or PhraseMatcher(stops)
        _MATCHERS_IN_USE[key] = self._matcher
        self._state = self._matcher.start
        self._include_stop = include_stop
        self._held = ""

    def add(self, text: str, may_stop: bool = True) -> str:
        """Return the text now safe to show. The first stop to end wins, then the longest."""
        if not self._matcher.phrases:
            return text
        seen = self._held + text
        for end, state in enumerate(self._matcher.states(self._state, text), len(self._held) + 1):
            if state.match_length and may_stop:
                start = end - state.match_length
                self.found = seen[start:end]
                self.finish()
                return seen[: end if self._include_stop else start]
            self._state = state
        safe = len(seen) - self._state.length
        self._held = seen[safe:]
        return seen[:safe]

    def finish(self) -> str:
        held, self._held, self._state = self._held, "", self._matcher.start
        return held


class StopTail:
    """How far a text's end has gone into a stop string. Unlike a `StopFinder`, it can branch."""

    def __init__(self, stops: Sequence[bytes], text_of: Callable[[int], bytes]) -> None:
        self.has_stop = False  # whether the last token completed one
        self._matcher = PhraseMatcher(stops)
        self._state = self._matcher.start
        self._text_of = text_of

    def after(self, token: int) -> "StopTail":
        if not self._matcher.phrases:
            return self
        states, longer = self._matcher.states(self._state, self._text_of(token)), copy(self)
        longer._state = states[-1] if states else self._state
        longer.has_stop = any(state.match_length for state in states)
        return longer
