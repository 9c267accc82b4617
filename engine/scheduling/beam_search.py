"""Beam search itself, with no cache and no model. It follows transformers' default rules."""

import heapq
import math
from typing import NamedTuple

from lockstep.engine.limits import ModelLimits
from lockstep.engine.request import FinishReason, Request, Token
from lockstep.engine.scheduling.step import Continuation
from lockstep.engine.text.stops import StopTail


class Hypothesis(NamedTuple):
    tokens: tuple[Token, ...]
    score: float  # the sum of its continuations' scores
    text: StopTail
    parent: int = 0  # its place among the open hypotheses of the round before
    finish_reason: FinishReason | None = None


class BeamSearch:
    """A search's hypotheses. Each round extends the open ones, and it ends when none is open."""

    def __init__(self, request: Request, limits: ModelLimits, text: StopTail) -> None:
        self.open = [Hypothesis((), 0.0, text)]
        self.finished: list[Hypothesis] = []  # both lists hold the best first
        self._params = request.params
        self._stop_tokens = limits.stop_tokens(request.params)
        self._max_tokens = limits.final_length(request) - len(request.prompt)

    def advance(self, continuations: list[list[Continuation]]) -> None:
        """Take a round. `continuations` has a list for each open hypothesis, best first."""
        width, parents, self.open = self._params.beam_width, self.open, []
        ranked = heapq.merge(
            *(
                [(-(parents[parent].score + score), parent, token) for score, token in options]
                for parent, options in enumerate(continuations)
            ),
            key=lambda candidate: candidate[:2],
        )
        for place, (cost, parent, token) in enumerate(ranked):
            child = self._extended(parents[parent], token)._replace(score=-cost, parent=parent)
            if not child.finish_reason:
                self.open.append(child)
            elif place < width:
                self.finished.append(child)
            if len(self.open) == width or (len(child.tokens) == self._max_tokens and place > width):
                break
        self.finished = heapq.nlargest(width, self.finished, key=self._merit)
        to_beat = self._merit(self.finished[-1]) if len(self.finished) == width else -math.inf
        if self.open and self._merit(self.open[0]) <= to_beat:
            self.open = []

    def _extended(self, parent: Hypothesis, token: Token) -> Hypothesis:
        tokens, text = (*parent.tokens, token), parent.text.after(token.id)
        reason: FinishReason | None = None
        if token.id in self._stop_tokens:
            reason = "stop"
        elif len(tokens) == self._max_tokens or (
            text.has_stop and len(tokens) > self._params.min_tokens
        ):
            reason = "length"  # whoever makes the text finds the stop string again, and says so
        return parent._replace(tokens=tokens, text=text, finish_reason=reason)

    def _merit(self, hypothesis: Hypothesis) -> float:
        return hypothesis.score / math.pow(len(hypothesis.tokens), self._params.length_penalty)
