"""Follows a growing text through a set of phrases, at a cost that does not grow with the set."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable
from dataclasses import dataclass
from typing import AnyStr, Generic


@dataclass(frozen=True, slots=True, eq=False)
class State:
    """The longest end of the text so far that begins a phrase."""

    length: int
    phrases: range  # the places of those that it begins
    fallback: "State | None"  # the next longest such end
    match_length: int  # of the longest phrase that the text ends with, or 0


class PhraseMatcher(Generic[AnyStr]):
    """An Aho-Corasick automaton, built as texts explore it: whole, it may have a million states."""

    def __init__(self, phrases: Iterable[AnyStr]) -> None:
        self.phrases: list[AnyStr] = sorted(set(phrases))
        self.start = State(0, range(len(self.phrases)), None, 0)
        self._transitions: dict[tuple[State, AnyStr], State] = {}

    def states(self, state: State, text: AnyStr) -> list[State]:
        """The state after each symbol of `text`."""
        states = []
        for at in range(len(text)):
            symbol = text[at : at + 1]
            state = self._transitions.get((state, symbol)) or self._explore(state, symbol)
            states.append(state)
        return states

    def _explore(self, state: State, symbol: AnyStr) -> State:
        """Make a transition, after those of the state's fallbacks, on which it builds."""
        unexplored = [state]
        while (shorter := unexplored[-1].fallback) and (shorter, symbol) not in self._transitions:
            unexplored.append(shorter)
        target = self._transitions[shorter, symbol] if shorter else self.start
        for source in reversed(unexplored):
            if phrases := self._continuing(source, symbol):
                length = source.length + 1
                is_whole = len(self.phrases[phrases.start]) == length
                target = State(length, phrases, target, length if is_whole else target.match_length)
            self._transitions[source, symbol] = target
        return target

    def _continuing(self, state: State, symbol: AnyStr) -> range:
        def next_symbol(phrase: AnyStr) -> AnyStr:
            return phrase[state.length : state.length + 1]

        bounds = state.phrases.start, state.phrases.stop
        return range(
            bisect_left(self.phrases, symbol, *bounds, key=next_symbol),
            bisect_right(self.phrases, symbol, *bounds, key=next_symbol),
        )
