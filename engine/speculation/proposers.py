"""Where draft tokens come from, and how many are worth proposing. Costs are in plain steps."""

from abc import ABC, abstractmethod
from array import array
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from itertools import accumulate, cycle, islice
from typing import NamedTuple
from weakref import WeakKeyDictionary

from lockstep.engine.request import SamplingParams
from lockstep.engine.scheduling.sequence import Sequence
from lockstep.engine.scheduling.step import Draft
from lockstep.engine.speculation.estimates import FadingRatio
from lockstep.engine.text.grammars import Constraint

_FIRST_CHANCE = 0.75  # that a draft token is accepted, before any has been tried
_ENGINE_HALF_LIFE_STEPS = 256
_SEQUENCE_HALF_LIFE_STEPS = 16
_MATCH_LENGTHS = (3, 6, 12)
_LIKELY_REPLY_TOKENS = 256


class DraftBudget(NamedTuple):
    """What a step offers a sequence."""

    most_tokens: int
    row_cost: float  # of one more row in a step
    sequences: int  # that may each add a row for a draft token
    now: int  # in steps


class Acceptance:
    """The chance that a draft token of some kind is right: the sequence's, or else the engine's."""

    def __init__(self) -> None:
        self._overall = FadingRatio(_ENGINE_HALF_LIFE_STEPS)
        self._own: WeakKeyDictionary[Sequence, FadingRatio] = WeakKeyDictionary()

    def chance(self, sequence: Sequence, now: int) -> float:
        return self._of(sequence).value(self._overall.value(_FIRST_CHANCE, now), now)

    def learn(self, sequence: Sequence, hits: int, proposed: int, now: int) -> None:
        for rate in (self._overall, self._of(sequence)):
            rate.add(hits, min(hits + 1, proposed), now)  # those after a miss were never tried

    def _of(self, sequence: Sequence) -> FadingRatio:
        return self._own.setdefault(sequence, FadingRatio(_SEQUENCE_HALF_LIFE_STEPS))


class Proposal(NamedTuple):
    draft: Draft
    expected_hits: float
    acceptance: Acceptance  # to be told how it went
    drafting_cost: float = 0  # of the draft model's steps, which all sequences share


class Proposer(ABC):
    """A source of drafts."""

    @abstractmethod
    def propose(self, sequence: Sequence, budget: DraftBudget) -> Proposal | None: ...


class ForcedTokens(Proposer):
    """Proposes the tokens that a grammar leaves no choice of, such as the rest of a JSON key."""

    def __init__(self, new_constraint: Callable[[SamplingParams], Constraint]) -> None:
        self._new_constraint = new_constraint
        self._constraints: WeakKeyDictionary[Sequence, Constraint] = WeakKeyDictionary()
        self._acceptance = Acceptance()

    def propose(self, sequence: Sequence, budget: DraftBudget) -> Proposal | None:
        request = sequence.request
        if not request.params.grammar:
            return None
        if sequence not in self._constraints:  # the sampler's own is for its thread alone
            self._constraints[sequence] = self._new_constraint(request.params)
        forced = self._constraints[sequence].forced_after(sequence.tokens[len(request.prompt) :])
        budget = budget._replace(most_tokens=min(budget.most_tokens, len(forced)))
        count, hits, _ = _best_length(self._acceptance.chance(sequence, budget.now), budget)
        return Proposal(Draft(count, forced[:count]), hits, self._acceptance) if count else None


class PromptLookup(Proposer):
    """Proposes that what followed the latest tokens before will follow them again."""

    def __init__(self) -> None:
        self._by_match_length: dict[int, Acceptance] = defaultdict(Acceptance)

    def propose(self, sequence: Sequence, budget: DraftBudget) -> Proposal | None:
        if not (match := _longest_earlier_match(sequence.tokens)):
            return None
        acceptance = self._by_match_length[len(match)]
        count, hits, _ = _best_length(acceptance.chance(sequence, budget.now), budget)
        tokens = list(islice(cycle(sequence.tokens[match.stop : match.stop + count]), count))
        return Proposal(Draft(count, tokens), hits, acceptance) if count else None


class DraftModel(Proposer):
    """Has a smaller model, or a head, propose. It reads a sequence only once that would pay."""

    def __init__(self, step_cost: float, is_head: bool = False) -> None:
        self._draft = partial(Draft, reads_states=is_head)
        self._step_cost = step_cost
        self._acceptance = Acceptance()

    def propose(self, sequence: Sequence, budget: DraftBudget) -> Proposal | None:
        chance = self._acceptance.chance(sequence, budget.now)
        count, hits, speedup = _best_length(chance, budget, self._step_cost)
        to_come = min(sequence.final_length - len(sequence.tokens), _LIKELY_REPLY_TOKENS)
        unread = len(sequence.tokens) - sequence.drafted_tokens
        if to_come * (1 - 1 / speedup) <= unread * budget.row_cost * self._step_cost:
            return None
        return Proposal(self._draft(count), hits, self._acceptance, count * self._step_cost)


def _best_length(
    chance: float, budget: DraftBudget, own_cost: float = 0
) -> tuple[int, float, float]:
    """The draft length that promises the most tokens for its time, its hits, and that speed-up."""
    cost = budget.sequences * budget.row_cost + own_cost
    gains = list(accumulate(chance**hits for hits in range(budget.most_tokens + 1)))
    speedups = [gain / (1 + count * cost) for count, gain in enumerate(gains)]
    count = speedups.index(max(speedups))
    return count, gains[count] - 1, speedups[count]


def _longest_earlier_match(tokens: "array[int]") -> range | None:
    """The latest place where the last tokens stood before. A miss costs one pass over them."""
    text, width, match = tokens.tobytes(), tokens.itemsize, None
    end = len(text) - width
    for length in _MATCH_LENGTHS:
        start = text.rfind(text[-length * width :], 0, end)
        if start < 0 or start % width:
            break
        match = range(start // width, start // width + length)
        end = match.stop * width
    return match
