"""Where draft tokens come from, and how many are worth proposing.

Costs are in plain steps: 1 is the time in which a sequence would have gained one token anyway.
"""

from abc import ABC, abstractmethod
from array import array
from dataclasses import dataclass
from itertools import accumulate, cycle, islice
from typing import NamedTuple
from weakref import WeakKeyDictionary

from lockstep.engine.scheduling.sequence import Sequence
from lockstep.engine.scheduling.step import Draft

_FIRST_CHANCE = 0.75  # that a draft token is accepted, before any has been tried
_PRIOR_TRIES = 2
_ENGINE_HALF_LIFE_STEPS = 256
_SEQUENCE_HALF_LIFE_STEPS = 16
_LEAST_SPEEDUP = 1.05  # speculating gives up planning ahead
_MATCH_LENGTHS = (12, 6, 3)
_LIKELY_REPLY_TOKENS = 256


class DraftBudget(NamedTuple):
    """What a step offers a sequence."""

    most_tokens: int
    row_cost: float  # of one more row in a step
    sequences: int  # that may each add a row for a draft token
    now: int  # in steps


@dataclass
class _AcceptanceRate:
    """Hits among tries. Both fade, so a proposer that has been given up gets another chance."""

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


class Proposer(ABC):
    """A source of drafts. It goes by a sequence's acceptance rate, or else by the engine's."""

    def __init__(self) -> None:
        self._overall = _AcceptanceRate(_ENGINE_HALF_LIFE_STEPS)
        self._rates: WeakKeyDictionary[Sequence, _AcceptanceRate] = WeakKeyDictionary()

    @abstractmethod
    def propose(self, sequence: Sequence, budget: DraftBudget) -> Draft | None: ...

    def learn(self, sequence: Sequence, hits: int, proposed: int, now: int) -> None:
        for rate in (self._overall, self._rate_of(sequence)):
            rate.add(hits, min(hits + 1, proposed), now)  # those after a miss were never tried

    def _best_count(
        self, sequence: Sequence, budget: DraftBudget, own_cost: float
    ) -> tuple[int, float]:
        """The draft length that promises the most tokens for its time, and that speed-up."""
        overall = self._overall.chance(_FIRST_CHANCE, budget.now)
        chance = self._rate_of(sequence).chance(overall, budget.now)
        cost = budget.sequences * budget.row_cost + own_cost
        gains = accumulate(chance**hits for hits in range(budget.most_tokens + 1))
        speedup, count = max((gain / (1 + count * cost), count) for count, gain in enumerate(gains))
        return (count, speedup) if speedup > _LEAST_SPEEDUP else (0, 1)

    def _rate_of(self, sequence: Sequence) -> _AcceptanceRate:
        return self._rates.setdefault(sequence, _AcceptanceRate(_SEQUENCE_HALF_LIFE_STEPS))


class PromptLookup(Proposer):
    """Proposes that what followed the latest tokens before will follow them again."""

    def propose(self, sequence: Sequence, budget: DraftBudget) -> Draft | None:
        if (at := _end_of_earlier_match(sequence.tokens)) is None:
            return None
        count, _ = self._best_count(sequence, budget, own_cost=0)
        tokens = list(islice(cycle(sequence.tokens[at : at + count]), count))
        return Draft(count, tokens) if count else None


class DraftModel(Proposer):
    """Has a smaller model, or a head, propose. It reads a sequence only once that would pay."""

    def __init__(self, step_cost: float, is_head: bool = False) -> None:
        super().__init__()
        self._is_head = is_head
        self._step_cost = step_cost

    def propose(self, sequence: Sequence, budget: DraftBudget) -> Draft | None:
        count, speedup = self._best_count(sequence, budget, self._step_cost)
        to_come = min(sequence.final_length - len(sequence.tokens), _LIKELY_REPLY_TOKENS)
        unread = len(sequence.tokens) - sequence.drafted_tokens
        pays = to_come * (1 - 1 / speedup) > unread * budget.row_cost * self._step_cost
        return Draft(count, reads_states=self._is_head) if pays else None


def _end_of_earlier_match(tokens: "array[int]") -> int | None:
    """Long matches come before recent ones."""
    text, width = tokens.tobytes(), tokens.itemsize
    for length in _MATCH_LENGTHS:
        start = text.rfind(text[-length * width :], 0, -width)
        if start >= 0 and start % width == 0:
            return start // width + length
    return None
