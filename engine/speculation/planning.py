"""Decides which chunks of a step with rows to spare get draft tokens.

The sampler draws at every drafted position just as it would have without the draft, and a token is
accepted only if it equals the draw. So drafts change when tokens are known, never what they are.
"""

from lockstep.engine.config import MOST_SPECULATIVE_ROWS
from lockstep.engine.request import Output
from lockstep.engine.scheduling.scheduler import Scheduler
from lockstep.engine.scheduling.sequence import Sequence
from lockstep.engine.scheduling.step import Chunk, Draft, Step
from lockstep.engine.speculation.proposers import DraftBudget, Proposer

# Reading the weights takes about as long as computing this many rows.
_FULL_CPU_ROWS = 8
_FULL_GPU_ROWS = 64


class Speculation:
    """Asks the proposers for drafts, and the scheduler for room. With none, it changes no step."""

    def __init__(self, scheduler: Scheduler, proposers: list[Proposer]) -> None:
        self._scheduler = scheduler
        self._proposers = proposers
        self._full_rows = _FULL_GPU_ROWS if scheduler.config.device == "cuda" else _FULL_CPU_ROWS
        self._steps = 0
        self._unverified: dict[str, tuple[Sequence, Proposer]] = {}  # by request

    def awaits(self, step: Step) -> bool:
        """Whether to settle `step` before planning the next: it has drafts, or the next may."""
        if self._unverified:
            return True
        budget = self._budget(step)
        return bool(budget and any(self._propose(chunk, budget) for chunk in step))

    def add_drafts(self, step: Step) -> Step:
        self._steps += bool(step)
        budget = self._budget(step)
        if not budget:
            return step
        chunks = [self._with_draft(chunk, budget) for chunk in step]
        return Step(chunks, step.moves + self._scheduler.cache.take_moves())

    def learn(self, chunk: Chunk, output: Output) -> None:
        """Tell a draft's proposer how many of its tokens were right."""
        if chunk.draft:
            sequence, proposer = self._unverified.pop(output.request_id)
            hits = max(0, len(output.tokens) - 1)
            proposer.learn(sequence, hits, chunk.draft.length, self._steps)

    def _budget(self, step: Step) -> DraftBudget | None:
        if not (self._proposers and step) or (rows := step.tokens) >= self._full_rows:
            return None
        config = self._scheduler.config
        spare_rows = max(0, min(MOST_SPECULATIVE_ROWS, config.step_tokens) - rows)
        most = min(config.num_speculative_tokens, spare_rows // len(step))
        return DraftBudget(most, 1 / self._full_rows, rows, self._steps)

    def _propose(
        self, chunk: Chunk, budget: DraftBudget
    ) -> tuple[Sequence, Proposer, Draft] | None:
        sequence, params = self._scheduler.running.get(chunk.request.id), chunk.request.params
        if not (sequence and chunk.samples) or params.reads_reply or params.beam_width > 1:
            return None
        most = min(budget.most_tokens, sequence.final_length - sequence.length)
        for proposer in self._proposers:
            if draft := proposer.propose(sequence, budget._replace(most_tokens=most)):
                return sequence, proposer, draft
        return None

    def _with_draft(self, chunk: Chunk, budget: DraftBudget) -> Chunk:
        if proposal := self._propose(chunk, budget):
            sequence, proposer, draft = proposal
            if (chunk := self._scheduler.add_draft(chunk, draft)).draft:
                self._unverified[chunk.request.id] = sequence, proposer
        return chunk
