"""Where guesses come from, and how many are worth making.

Costs are in plain steps: 1 is the time in which a sequence would have gained one token anyway.
"""

from abc import ABC, abstractmethod
from array import array
from dataclasses import dataclass
from itertools import accumulate, cycle, islice
from typing import NamedTuple
from weakref import WeakKeyDictionary

from lockstep.engine.scheduling.sequence import Sequence
from lockstep.engine.scheduling.step import Guesses

_FIRST_CHANCE = 0.75  # that a guess is right, before any has been tried
_PRIOR_TRIES = 2
_ENGINE_HALF_LIFE_STEPS = 256
_SEQUENCE_HALF_LIFE_STEPS = 16
_LEAST_SPEEDUP = 1.05  # guessing gives up planning ahead
_MATCH_LENGTHS = (12, 6, 3)
_LIKELY_REPLY_TOKENS = 256


class Terms(NamedTuple):
    """What a step offers a sequence."""

    most_guesses: int
    row_cost: float  # of one more row in a step
    sequences: int  # that may each add a row for a guess
    now: int  # in steps


@dataclass
class _Record:
    """Hits among tries. Both fade, so a guesser that has been given up gets another chance."""

    half_life_steps: int
    hits: float = 0
    tries: float = 0
    as_of: int = 0

    def add(self, hits: int, tries: int, now: int) -> None:
        kept = 0.5 ** ((now - self.as_of) / self.half_life_steps)
        self.hits, self.tries, self.as_of = self.hits * kept + hits, self.tries * kept + tries, now

    def chance(self, prior: float, now: int) -> float:
        self.add(0, 0, now)
        return (self.hits + _PRIOR_TRIES * prior) / (self.tries + _PRIOR_TRIES)


class Guesser(ABC):
    """A sequence is judged by its own record, and until it has one, by everybody's."""

    def __init__(self) -> None:
        self._overall = _Record(_ENGINE_HALF_LIFE_STEPS)
        self._records: WeakKeyDictionary[Sequence, _Record] = WeakKeyDictionary()

    @abstractmethod
    def propose(self, sequence: Sequence, terms: Terms) -> Guesses | None: ...

    def learn(self, sequence: Sequence, hits: int, guesses: int, now: int) -> None:
        for record in (self._overall, self._record(sequence)):
            record.add(hits, min(hits + 1, guesses), now)  # those after a miss were never tried

    def _best_count(self, sequence: Sequence, terms: Terms, own_cost: float) -> tuple[int, float]:
        """The number of guesses that promises the most tokens for its time, and that speed-up."""
        overall = self._overall.chance(_FIRST_CHANCE, terms.now)
        chance = self._record(sequence).chance(overall, terms.now)
        cost = terms.sequences * terms.row_cost + own_cost
        gains = accumulate(chance**hits for hits in range(terms.most_guesses + 1))
        speedup, count = max((gain / (1 + count * cost), count) for count, gain in enumerate(gains))
        return (count, speedup) if speedup > _LEAST_SPEEDUP else (0, 1)

    def _record(self, sequence: Sequence) -> _Record:
        return self._records.setdefault(sequence, _Record(_SEQUENCE_HALF_LIFE_STEPS))


class PromptLookup(Guesser):
    """Guesses that what followed the latest tokens before will follow them again."""

    def propose(self, sequence: Sequence, terms: Terms) -> Guesses | None:
        if (at := _end_of_earlier_match(sequence.tokens)) is None:
            return None
        count, _ = self._best_count(sequence, terms, own_cost=0)
        tokens = list(islice(cycle(sequence.tokens[at : at + count]), count))
        return Guesses(count, tokens) if count else None


class DraftModel(Guesser):
    """Has a smaller model guess. It reads a sequence only once that looks worth the reading."""

    def __init__(self, step_cost: float) -> None:
        super().__init__()
        self._step_cost = step_cost

    def propose(self, sequence: Sequence, terms: Terms) -> Guesses | None:
        count, speedup = self._best_count(sequence, terms, self._step_cost)
        to_come = min(sequence.final_length - len(sequence.tokens), _LIKELY_REPLY_TOKENS)
        unread = len(sequence.tokens) - sequence.drafted_tokens
        pays = to_come * (1 - 1 / speedup) > unread * terms.row_cost * self._step_cost
        return Guesses(count) if pays else None


def _end_of_earlier_match(tokens: "array[int]") -> int | None:
    """Long matches come before recent ones."""
    text, width = tokens.tobytes(), tokens.itemsize
    for length in _MATCH_LENGTHS:
        start = text.rfind(text[-length * width :], 0, -width)
        if start >= 0 and start % width == 0:
            return start // width + length
    return None
