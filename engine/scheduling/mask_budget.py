"""Keeps slow grammars from holding up a step, by letting their sequences take turns."""

from collections import Counter

from lockstep.engine.scheduling.sequence import Sequence
from lockstep.engine.scheduling.step import Step

_MOST_WAIT_S = 0.03
_FEWEST_ROWS = 2
_UNTRIED_ROWS = 16  # that may have a grammar before anything is known of its cost


class MaskBudget:
    """How many rows with a grammar a step may have. A mask takes microseconds, or milliseconds."""

    def __init__(self) -> None:
        self.rows = _UNTRIED_ROWS
        self._turns = 0

    @property
    def is_tight(self) -> bool:
        """Whether masks are too slow to be made for draft tokens too."""
        return self.rows < _UNTRIED_ROWS

    def learn(self, step: Step, waited_s: float) -> None:
        """Adjust to a step that was held up for `waited_s`. The budget at most doubles."""
        if not (rows := sum(bool(chunk.request.params.grammar) for chunk in step)):
            self.rows = _UNTRIED_ROWS
        elif 2 * waited_s > _MOST_WAIT_S:
            self.rows = max(_FEWEST_ROWS, round(rows * _MOST_WAIT_S / waited_s))
        else:
            self.rows = max(2 * rows, min(self.rows, _UNTRIED_ROWS))

    def take_turn(self, sequences: list[Sequence]) -> list[Sequence]:
        """Those that run in this step, in order. Each call gets a row before any gets a second."""
        constrained = [each for each in sequences if each.request.params.grammar]
        if len(constrained) <= self.rows:
            return sequences
        constrained.sort(key=lambda sequence: sequence.last_turn)
        rows_by_call: Counter[int] = Counter()

        def row_in_its_call(sequence: Sequence) -> int:
            rows_by_call[call := id(sequence.request.params)] += 1
            return rows_by_call[call]

        constrained.sort(key=row_in_its_call)
        self._turns += 1
        for sequence in constrained[: self.rows]:
            sequence.last_turn = self._turns
        resting = set(constrained[self.rows :])
        return [each for each in sequences if each not in resting]
