"""Tokens and log-probabilities on their way back from the device. Nothing else makes the trip."""

import math
from dataclasses import dataclass
from functools import cached_property
from itertools import islice

import torch
from torch import Tensor

from lockstep.engine.devices.device import Device
from lockstep.engine.errors import RequestError
from lockstep.engine.request import MAX_TOP_LOGPROBS, Candidate, Token
from lockstep.engine.scheduling.step import Continuation
from lockstep.kernels.interface import NO_TOKEN, Kernels


@dataclass(frozen=True)
class SamplerOutput:
    """A step's sampled tokens and log-probabilities. Valid once the device has synchronised."""

    tokens: Tensor  # [rows]
    first_logits: Tensor  # [rows]: a NaN in the model reaches all of a row, and so these
    wanted: list[int | None]  # each row's number of alternatives, or None for no log-probabilities
    ids: Tensor | None = None  # [rows that want them, 1 + alternatives]: the token comes first
    logprobs: Tensor | None = None  # as `ids`

    @classmethod
    def begin(
        cls,
        kernels: Kernels,
        device: Device,
        logits: Tensor,
        tokens: Tensor,
        wanted: list[int | None],
    ) -> "SamplerOutput":
        fetched = device.download(tokens), device.download(logits[:, 0].clone())
        if not (rows := _rows_with_logprobs(wanted)):
            return cls(*fetched, wanted)
        if len(rows) < len(wanted):
            chosen = device.upload(rows)
            logits, tokens = logits[chosen], tokens[chosen]
        normalisers = logits.new_empty(len(rows))
        kernels.log_sum_exp(logits, normalisers)
        # Always the most that can be asked for, so that a neighbour's wish cannot reorder ties.
        best = logits.topk(min(MAX_TOP_LOGPROBS, logits.shape[1])).indices
        ids = torch.cat([tokens.clamp(min=0)[:, None], best], dim=1)
        logprobs = logits.gather(1, ids) - normalisers[:, None]
        return cls(*fetched, wanted, device.download(ids), device.download(logprobs))

    def token(self, row: int) -> Token:
        token, logprob, alternatives = self._tokens[row], None, []
        if row in self._candidates:
            (_, logprob), *alternatives = self._candidates[row]
            alternatives.sort(key=lambda candidate: (-candidate.logprob, candidate.id))
        if token == NO_TOKEN or math.isnan(logprob or 0):
            raise self.why_no_token(row)
        return Token(token, logprob, tuple(alternatives[: self.wanted[row]]))

    def why_no_token(self, row: int) -> Exception:
        if self.first_logits[row].isfinite():
            return RequestError("between them, these settings ban every token that could come next")
        return ArithmeticError("the logits are not finite")

    @cached_property
    def _tokens(self) -> list[int]:
        return self.tokens.tolist()

    @cached_property
    def _candidates(self) -> dict[int, list[Candidate]]:
        if self.ids is None or self.logprobs is None:
            return {}
        rows = zip(
            _rows_with_logprobs(self.wanted), self.ids.tolist(), self.logprobs.tolist(), strict=True
        )
        return {row: list(map(Candidate, ids, logprobs)) for row, ids, logprobs in rows}


@dataclass(frozen=True)
class Ranking:
    """The best tokens to follow one beam. Valid once the device has synchronised."""

    ids: Tensor  # [candidates]
    scores: Tensor  # as `ids`
    logprobs: Tensor  # as `ids`
    best: SamplerOutput  # of the first, for the alternatives that they all share
    width: int
    stop_tokens: frozenset[int]

    def continuations(self) -> list[Continuation]:
        best, scores = self.best.token(0), self.scores.tolist()
        if not math.isfinite(scores[0]):  # a NaN would come first
            raise self.best.why_no_token(0)
        costs = (-score for score in scores)
        ranked = sorted(zip(costs, self.ids.tolist(), self.logprobs.tolist(), strict=True))
        # A token that ends a reply counts only among the first `width`, and there may be 1,024.
        useful = (
            Continuation(
                -cost, Token(token, None if best.logprob is None else own, best.alternatives)
            )
            for place, (cost, token, own) in enumerate(ranked)
            if cost < math.inf and (place < self.width or token not in self.stop_tokens)
        )
        return list(islice(useful, 2 * self.width + 1))


def _rows_with_logprobs(wanted: list[int | None]) -> list[int]:
    return [row for row, count in enumerate(wanted) if count is not None]
