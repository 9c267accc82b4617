"""Chooses tokens and reports log-probabilities, for every caller, with each request's own settings.

Nothing here remembers a draw. The noise is a function of the seed, the choice, the position and
the token, and penalties are counted afresh from the tokens so far. A request therefore gets the
same tokens whatever runs beside it, and wherever it resumes.
"""

from hashlib import blake2b

import torch
from torch import Tensor

from lockstep.engine.limits import ModelLimits
from lockstep.engine.request import MAX_TOP_LOGPROBS, Candidate, Request, SamplingParams, Token
from lockstep.engine.scheduling.step import Chunk
from lockstep.kernels.interface import Kernels, SamplingTable

_COPIED_SETTINGS = (
    "temperature",
    "top_k",
    "top_p",
    "min_p",
    "repetition_penalty",
    "presence_penalty",
    "frequency_penalty",
)


class Sampler:
    def __init__(self, kernels: Kernels, limits: ModelLimits, seats: int, token_count: int) -> None:
        """Ids from `token_count` on pad the model's vocabulary. They have no text to be drawn."""
        self.table = SamplingTable.allocate(seats, limits.max_model_len, kernels.device)
        self._kernels = kernels
        self._limits = limits
        self._token_count = min(token_count, limits.vocabulary_size)

    def configure(self, seat: int, request: Request) -> None:
        for name in _COPIED_SETTINGS:
            getattr(self.table, name)[seat] = getattr(request.params, name)
        self.table.prompt_length[seat] = len(request.prompt)
        self.table.noise_key[seat] = _noise_key(request.params.seed, request.choice)

    def sample(self, logits: Tensor, chunks: list[Chunk]) -> list[Token]:
        """Draw each chunk's next token into its seat's history. `logits` is left as it is."""
        places = [[chunk.span.seat for chunk in chunks], [chunk.span.stop - 1 for chunk in chunks]]
        seats, positions = torch.tensor(places, dtype=torch.int32, device=logits.device)
        tokens = torch.empty_like(seats)
        scores = self._adjust(logits, chunks, seats, positions)
        self._kernels.sample(scores[:, : self._token_count], seats, positions, self.table, tokens)
        self.table.history[seats, positions + 1] = tokens
        return self._describe(logits, tokens, [chunk.request.params.logprobs for chunk in chunks])

    def score(self, logits: Tensor, chunk: Chunk, positions: range) -> list[Token]:
        """The prompt tokens that follow `positions`, with their log-probabilities."""
        tokens = self.table.history[chunk.span.seat, positions.start + 1 : positions.stop + 1]
        return self._describe(logits, tokens, [chunk.request.params.prompt_logprobs] * len(tokens))

    def _adjust(
        self, logits: Tensor, chunks: list[Chunk], seats: Tensor, positions: Tensor
    ) -> Tensor:
        """Biases and bans, then penalties, on a copy if there are any."""
        biases = {
            (row, token): bias
            for row, chunk in enumerate(chunks)
            for token, bias in self._biases(chunk).items()
        }
        penalised = any(_has_penalties(chunk.request.params) for chunk in chunks)
        scores = logits.clone() if biases or penalised else logits
        if biases:
            rows, tokens = torch.tensor(list(biases), device=logits.device).T
            scores[rows, tokens] += torch.tensor(list(biases.values()), device=logits.device)
        if penalised:
            self._kernels.penalise(scores, seats, positions, self.table)
        return scores

    def _biases(self, chunk: Chunk) -> dict[int, float]:
        params = chunk.request.params
        if chunk.span.stop - len(chunk.request.prompt) >= params.min_tokens:
            return params.logit_bias
        return params.logit_bias | dict.fromkeys(self._limits.stop_tokens(params), -torch.inf)

    def _describe(self, logits: Tensor, tokens: Tensor, wanted: list[int | None]) -> list[Token]:
        """`wanted` is each row's number of alternatives, or None for no log-probabilities."""
        described = [Token(token) for token in tokens.tolist()]
        rows = [row for row, count in enumerate(wanted) if count is not None]
        if not rows:
            return described
        if len(rows) < len(wanted):
            logits, tokens = logits[rows], tokens[rows]
        normalisers = logits.new_empty(len(rows))
        self._kernels.log_sum_exp(logits, normalisers)
        # Always the most that can be asked for, so that a neighbour's wish cannot reorder ties.
        best = logits.topk(min(MAX_TOP_LOGPROBS, logits.shape[1])).indices
        ids = torch.cat([tokens.clamp(min=0)[:, None], best], dim=1)
        logprobs = logits.gather(1, ids) - normalisers[:, None]
        for row, row_ids, values in zip(rows, ids.tolist(), logprobs.tolist(), strict=True):
            alternatives = tuple(map(Candidate, row_ids[1:], values[1:]))[: wanted[row]]
            described[row] = Token(described[row].id, values[0], alternatives)
        return described


def _has_penalties(params: SamplingParams) -> bool:
    return bool(
        params.repetition_penalty != 1 or params.presence_penalty or params.frequency_penalty
    )


def _noise_key(seed: int, choice: int) -> int:
    digest = blake2b(f"{seed}/{choice}".encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little", signed=True)
