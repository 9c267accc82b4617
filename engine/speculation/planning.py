"""Decides which chunks of a step with rows to spare get draft tokens.

The sampler draws at every drafted position just as it would have without the draft, and a token is
accepted only if it equals the draw. So drafts change when tokens are known, never what they are.
"""

import time
from contextlib import suppress

from lockstep.engine.config import MOST_SPECULATIVE_ROWS
from lockstep.engine.request import Output
from lockstep.engine.scheduling.scheduler import Scheduler
from lockstep.engine.scheduling.sequence import Sequence
from lockstep.engine.scheduling.step import Chunk, Step
from lockstep.engine.speculation.estimates import RowCost
from lockstep.engine.speculation.proposers import DraftBudget, Proposal, Proposer

# Reading the weights takes about as long as computing this many rows.
_FULL_CPU_ROWS = 8
_FULL_GPU_ROWS = 64
_LEAST_SPEEDUP = 1.05  # speculating gives up planning ahead


class Speculation:
    """Asks the proposers for drafts, and the scheduler for room. With none, it changes no step."""

    def __init__(self, scheduler: Scheduler, proposers: list[Proposer]) -> None:
        self._scheduler = scheduler
        self._proposers = proposers
        self._on_gpu = scheduler.config.device == "cuda"
        self._full_rows = _FULL_GPU_ROWS if self._on_gpu else _FULL_CPU_ROWS
        self.row_cost = RowCost(1 / self._full_rows)
        self._steps = 0
        self._last_step_ended = 0.0
        self._unverified: dict[Sequence, Proposal] = {}

    def awaits(self, step: Step) -> bool:
        """Whether to settle `step` before planning the next: it has drafts, or the next may."""
        if self._unverified:
            return True
        # A forced run shows only after the token that begins it, and a CPU loses little by waiting.
        has_grammar = any(chunk.request.params.grammar for chunk in step)
        if has_grammar and not self._on_gpu and self._can_overlap == 1 and self._budget(step):
            return True
        return bool(self._proposals(step))

    def add_drafts(self, step: Step) -> Step:
        self._steps += bool(step)
        if not (proposals := self._proposals(step)):
            return step
        chunks = [self._with_draft(chunk, proposals) for chunk in step]
        return Step(chunks, step.moves + self._scheduler.cache.take_moves())

    def learn(self, step: Step, outputs: list[Output]) -> None:
        """Take in how long a step took, and how many of its draft tokens were right."""
        began, self._last_step_ended = self._last_step_ended, time.perf_counter()
        pairs = zip(step, outputs, strict=True)
        drafted = {it.request.id: (it.draft, output) for it, output in pairs if it.draft}
        proposals = self._unverified if drafted else {}
        if self._proposers and len(step) < self._full_rows:
            drafting_cost = max((each.drafting_cost for each in proposals.values()), default=0)
            self.row_cost.observe(step, self._last_step_ended - began, drafting_cost, self._steps)
        while proposals:
            sequence, proposal = proposals.popitem()
            draft, output = drafted[sequence.request.id]
            hits = max(0, len(output.tokens) - 1)
            proposal.acceptance.learn(sequence, hits, draft.length, self._steps)

    @property
    def _can_overlap(self) -> int:
        """The steps that a pipeline would run at once. One with drafts runs alone."""
        scheduler = self._scheduler
        return max(1, min(scheduler.config.pipeline_parallel_size, len(scheduler.running)))

    def _budget(self, step: Step) -> DraftBudget | None:
        if not (self._proposers and step) or (rows := step.tokens) >= self._full_rows:
            return None
        config = self._scheduler.config
        spare_rows = max(0, min(MOST_SPECULATIVE_ROWS, config.step_tokens) - rows)
        most = min(config.num_speculative_tokens, spare_rows // len(step))
        return DraftBudget(most, self.row_cost.at(self._steps), rows, self._steps) if most else None

    def _proposals(self, step: Step) -> dict[str, Proposal]:
        """By request. There are none unless the step as a whole would gain by them."""
        if not (budget := self._budget(step)):
            return {}
        found = {it.request.id: made for it in step if (made := self._propose(it, budget))}
        if not found:
            return {}
        proposals = found.values()
        gain = 1 + sum(each.expected_hits for each in proposals) / len(step)
        cost = 1 + budget.row_cost * sum(each.draft.length for each in proposals)
        cost += max(each.drafting_cost for each in proposals)
        return found if gain / cost > _LEAST_SPEEDUP * self._can_overlap else {}

    def _propose(self, chunk: Chunk, budget: DraftBudget) -> Proposal | None:
        sequence, params = self._scheduler.running.get(chunk.request.id), chunk.request.params
        if not (sequence and chunk.samples) or params.beam_width > 1:
            return None
        if params.grammar and self._scheduler.mask_budget.is_tight:
            return None
        most = min(budget.most_tokens, sequence.final_length - sequence.length)
        for proposer in self._proposers:
            with suppress(Exception):  # a request's fault will show in its draw, and fail it alone
                if proposal := proposer.propose(sequence, budget._replace(most_tokens=most)):
                    return proposal
        return None

    def _with_draft(self, chunk: Chunk, proposals: dict[str, Proposal]) -> Chunk:
        proposal = proposals.get(chunk.request.id)
        if proposal and (chunk := self._scheduler.add_draft(chunk, proposal.draft)).draft:
            self._unverified[self._scheduler.running[chunk.request.id]] = proposal
        return chunk
