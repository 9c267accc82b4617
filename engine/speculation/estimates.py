"""Running estimates of what draft tokens gain and cost.

Costs are in plain steps: 1 is the time in which a sequence would have gained one token anyway.
"""

from dataclasses import dataclass

from lockstep.engine.scheduling.step import Step

_PRIOR_WEIGHT = 2
_COST_HALF_LIFE_STEPS = 512
_FRESH_STEPS = 32  # for which a plain step's time still holds, as contexts grow
_MOST_STEPS_LOST = 4  # to one step's drafts: a longer delay has some other cause


@dataclass
class FadingRatio:
    """Two sums, such as hits and tries. Both fade, so what was given up gets another chance."""

    half_life_steps: int
    above: float = 0
    below: float = 0
    as_of: int = 0

    def add(self, above: float, below: float, now: int) -> None:
        kept = 0.5 ** ((now - self.as_of) / self.half_life_steps)
        self.above, self.below = self.above * kept + above, self.below * kept + below
        self.as_of = now

    def value(self, prior: float, now: int) -> float:
        self.add(0, 0, now)
        return (self.above + _PRIOR_WEIGHT * prior) / (self.below + _PRIOR_WEIGHT)


class RowCost:
    """What one more row adds to a step. It starts as a guess, which the clock corrects.

    Experts, long contexts and recurrent state all make a row dearer, and many cores cheaper.
    """

    def __init__(self, guess: float) -> None:
        self._guess = guess
        self._measured = FadingRatio(_COST_HALF_LIFE_STEPS)
        self._plain_s = 0.0  # a step with no drafts
        self._plain_sequences = self._plain_as_of = 0

    def at(self, now: int) -> float:
        return max(self._guess / 4, self._measured.value(self._guess, now))

    def observe(self, step: Step, seconds: float, drafting_cost: float, now: int) -> None:
        """`seconds` is since the step before ended, with any planning that was not overlapped."""
        rows = sum(chunk.draft.length for chunk in step if chunk.draft)
        if step.tokens - rows > len(step) or any(it.initial_tokens is not None for it in step):
            return  # a prompt is being read, and the engine may have been idle
        is_fresh = self._plain_sequences == len(step) and now - self._plain_as_of < _FRESH_STEPS
        if not rows:
            seconds = min(seconds, 2 * self._plain_s) if is_fresh else seconds
            self._plain_s = (3 * self._plain_s + seconds) / 4 if is_fresh else seconds
            self._plain_sequences, self._plain_as_of = len(step), now
        elif is_fresh:
            extra = seconds / self._plain_s - 1 - drafting_cost
            self._measured.add(min(extra, rows, _MOST_STEPS_LOST), rows, now)
