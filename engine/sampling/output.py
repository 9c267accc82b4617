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

_FETCHED_COUNTS = (0, 20, MAX_TOP_LOGPROBS)


@dataclass(frozen=True)
class SamplerOutput:
    """A step's sampled tokens and log-probabilities. Valid once the device has synchronised."""

    tokens: Tensor  # [rows]
    first_logits: Tensor  # [rows]: a NaN in the model reaches all of a row, and so these
    wanted: list[int | None]  # each row's number of alternatives, or None for no log-probabilities
    ids: Tensor | None = None  # [rows that want them, 1 + alternatives]: the token comes first
    logprobs: Tensor | None = None  # as `ids`
    ranks: Tensor | None = None  # [rows that want them]

    @classmethod
    def begin(
        cls,
        kernels: Kernels,
        device: Device,
        logits: Tensor,
        tokens: Tensor,
        wanted: list[int | None],
        reported: Tensor | None = None,
        normalises: bool = True,
    ) -> "SamplerOutput":
        """`reported` stands in for the logits of the rows that want log-probabilities."""
        fetched = device.download(tokens), device.download(logits[:, 0].clone())
        if not (rows := rows_with_logprobs(wanted)):
            return cls(*fetched, wanted)
        if len(rows) < len(wanted):
            chosen = device.upload(rows)
            logits, tokens = logits[chosen] if reported is None else reported, tokens[chosen]
        elif reported is not None:
            logits = reported
        normalisers = logits.new_zeros(len(rows))
        if normalises:
            kernels.log_sum_exp(logits, normalisers)
        best = _best_ids(logits, [wanted[row] or 0 for row in rows], device)
        ids = torch.cat([tokens.clamp(min=0)[:, None], best], dim=1)
        values = logits.gather(1, ids)
        ranks = (logits > values[:, :1]).sum(1, dtype=torch.int32) + 1
        results = ids, values - normalisers[:, None], ranks
        return cls(*fetched, wanted, *map(device.download, results))

    def token(self, row: int) -> Token:
        token = self._scored.get(row) or Token(self.drawn[row])
        if self.drawn[row] == NO_TOKEN or math.isnan(token.logprob or 0):
            raise self.why_no_token(row)
        return token

    def why_no_token(self, row: int) -> Exception:
        if self.first_logits[row].isfinite():
            return RequestError("between them, these settings ban every token that could come next")
        return ArithmeticError("the logits are not finite")

    @cached_property
    def drawn(self) -> list[int]:
        return self.tokens.tolist()

    @cached_property
    def _scored(self) -> dict[int, Token]:
        if self.ids is None or self.logprobs is None or self.ranks is None:
            return {}
        columns = (each.tolist() for each in (self.ids, self.logprobs, self.ranks))
        return {
            row: _scored(ids, logprobs, rank, self.wanted[row] or 0)
            for row, ids, logprobs, rank in zip(
                rows_with_logprobs(self.wanted), *columns, strict=True
            )
        }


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


def rows_with_logprobs(wanted: list[int | None]) -> list[int]:
    return [row for row, count in enumerate(wanted) if count is not None]


def _fetched(alternatives: int) -> int:
    """How many to fetch. A row's own wish decides, so that no neighbour reorders its ties."""
    return next(count for count in _FETCHED_COUNTS if count >= alternatives)


def _best_ids(logits: Tensor, wanted: list[int], device: Device) -> Tensor:
    counts = [min(_fetched(count), logits.shape[1]) for count in wanted]
    if len(set(counts)) == 1 and counts[0]:
        return logits.topk(counts[0]).indices
    best = logits.new_zeros(len(logits), max(counts), dtype=torch.int64)
    for count in set(counts) - {0}:
        rows = device.upload([row for row, own in enumerate(counts) if own == count])
        best[rows, :count] = logits[rows].topk(count).indices
    return best


def _scored(ids: list[int], logprobs: list[float], rank: int, wanted: int) -> Token:
    """Tokens that tie go by id, among the alternatives, and a token that is not listed follows."""
    (token, logprob), *others = map(Candidate, ids[: 1 + _fetched(wanted)], logprobs)
    others = [each for each in others if each.logprob > -math.inf]
    listed = tuple(sorted(others, key=lambda each: (-each.logprob, each.id))[:wanted])
    places = (place for place, each in enumerate(listed, 1) if each.id == token)
    return Token(token, logprob, listed, next(places, max(rank, len(listed) + 1)))
