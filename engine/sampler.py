"""Chooses tokens and reports log-probabilities, for every caller, with each request's own settings.

Nothing here remembers a draw. The noise is a function of the seed, the prompt, the choice, the
position and the token, and penalties are counted afresh from the tokens so far. A request
therefore gets the same tokens whatever runs beside it, and wherever it resumes.
"""

from array import array
from collections.abc import Set
from hashlib import blake2b
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import pad

from lockstep.engine.devices.device import Device
from lockstep.engine.limits import ModelLimits
from lockstep.engine.readout import Ranking, Readout
from lockstep.engine.request import Request, SamplingParams
from lockstep.engine.scheduling.step import Chunk
from lockstep.engine.text.bans import Bans
from lockstep.engine.text.grammars import Constraint, Grammars
from lockstep.engine.text.tokenizer import Tokenizer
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


class _Bias(NamedTuple):
    tokens: Tensor
    values: Tensor
    until_position: float = torch.inf

    def apply(self, scores: Tensor) -> None:
        scores.index_add_(0, self.tokens, self.values)


class _Only(NamedTuple):
    """Bans every other token."""

    tokens: Tensor  # int64
    until_position: float = torch.inf

    def apply(self, scores: Tensor) -> None:
        kept = scores.index_select(0, self.tokens)
        scores.fill_(-torch.inf).index_copy_(0, self.tokens, kept)


class Sampler:
    def __init__(
        self,
        kernels: Kernels,
        device: Device,
        limits: ModelLimits,
        seats: int,
        tokenizer: Tokenizer,
    ) -> None:
        """Ids past the tokenizer's pad the model's vocabulary. They have no text to be drawn."""
        self.table = SamplingTable.allocate(seats, limits.max_model_len, kernels.device)
        self.tokenizer = tokenizer
        self._kernels = kernels
        self._device = device
        self._biases: dict[int, list[_Bias | _Only]] = {}  # by seat
        self._limits = limits
        self._token_count = min(tokenizer.token_count, limits.vocabulary_size)
        self._bans = Bans(tokenizer)
        self.grammars = Grammars(tokenizer, limits.end_tokens)
        self._constraints: dict[int, Constraint] = {}  # by seat

    @property
    def size_bytes(self) -> int:
        """The history, and at times two copies of the logits."""
        return (
            self.table.history.nbytes
            + 2 * 4 * len(self.table.history) * self._limits.vocabulary_size
        )

    def configure(self, seat: int, request: Request) -> None:
        params = request.params
        biases = self._biases[seat] = []
        for name in _COPIED_SETTINGS:
            getattr(self.table, name)[seat].fill_(getattr(params, name))
        self.table.prompt_length[seat].fill_(len(request.prompt))
        self.table.noise_key[seat].fill_(_noise_key(request))
        if params.grammar:
            self._constraints[seat] = self.grammars.constraint(params.grammar)
        if params.logit_bias:
            tokens, values = zip(*params.logit_bias.items(), strict=True)
            biases.append(
                _Bias(self._device.upload(tokens), self._device.upload(values, torch.float32))
            )
        if params.allowed_token_ids:
            biases.append(_Only(self._device.upload(params.allowed_token_ids, torch.int64)))
        if params.min_tokens:
            early = len(request.prompt) + params.min_tokens
            biases.append(self._ban(self._limits.stop_tokens(params), until_position=early))
        if banned := self._bans.always(params.bad_words).union(params.bad_token_ids):
            biases.append(self._ban(banned))

    def sample(self, logits: Tensor, chunks: list[Chunk]) -> Readout:
        """Draw each chunk's next token into its seat's history. `logits` is left as it is."""
        tokens = self._draw(logits, chunks)
        wanted = [chunk.request.params.logprobs for chunk in chunks]
        return Readout.begin(self._kernels, self._device, logits, tokens, wanted)

    def guess(self, logits: Tensor, chunks: list[Chunk]) -> None:
        """Draw from a draft model's logits. With the real draw's noise, the two tend to agree."""
        padded = pad(logits, (0, self._limits.vocabulary_size - logits.shape[1]))  # or cut
        self._draw(padded, chunks)

    def rank(self, logits: Tensor, chunk: Chunk) -> Ranking:
        """The candidates for one beam, whose one row is taken alone so that ties fall alike.

        As in transformers, biases and penalties act on log-probabilities here.
        """
        params, download = chunk.request.params, self._device.download
        seats, positions = self._places([chunk])
        normaliser = logits.new_empty(1)
        self._kernels.log_sum_exp(logits, normaliser)
        logprobs = logits - normaliser
        scores = self._adjust(logprobs, [chunk], seats, positions)[0, : self._token_count]
        # Enough to fill the search from this beam alone, though some of them would end a reply.
        enough = 2 * params.beam_width + len(self._limits.stop_tokens(params))
        scores, ids = scores.topk(min(enough, len(scores)))
        best = Readout.begin(self._kernels, self._device, logits, ids[:1], [params.logprobs])
        return Ranking(download(ids), download(scores), download(logprobs[0, ids]), best)

    def score(self, logits: Tensor, chunk: Chunk, positions: range) -> Readout:
        """The prompt tokens that follow `positions`, with their log-probabilities."""
        tokens = self.table.history[chunk.span.seat, positions.start + 1 : positions.stop + 1]
        wanted = [chunk.request.params.prompt_logprobs] * len(tokens)
        # A copy: by the time it is read, the seat may be another request's.
        return Readout.begin(self._kernels, self._device, logits, tokens.clone(), wanted)

    def _places(self, chunks: list[Chunk]) -> Tensor:
        """`[2, chunks]`: their seats, and their last positions."""
        places = [[chunk.span.seat for chunk in chunks], [chunk.span.stop - 1 for chunk in chunks]]
        return self._device.upload(places)

    def _draw(self, logits: Tensor, chunks: list[Chunk]) -> Tensor:
        seats, positions = self._places(chunks)
        tokens = torch.empty_like(seats)
        scores = self._adjust(logits, chunks, seats, positions)
        self._kernels.sample(scores[:, : self._token_count], seats, positions, self.table, tokens)
        self.table.history[seats, positions + 1] = tokens
        return tokens

    def _adjust(
        self, logits: Tensor, chunks: list[Chunk], seats: Tensor, positions: Tensor
    ) -> Tensor:
        """Biases and bans, then penalties, on a copy if there are any."""
        edits = [
            (row, bias) for row, chunk in enumerate(chunks) for bias in self._biases_now(chunk)
        ]
        penalised = any(_has_penalties(chunk.request.params) for chunk in chunks)
        scores = logits.clone() if edits or penalised else logits
        for row, bias in edits:
            bias.apply(scores[row])
        if penalised:
            self._kernels.penalise(scores, seats, positions, self.table)
        return scores

    def _biases_now(self, chunk: Chunk) -> list[_Bias | _Only]:
        span, words = chunk.span, chunk.request.params.bad_words
        biases = [bias for bias in self._biases[span.seat] if span.stop < bias.until_position]
        if words and (banned := self._bans.after(words, chunk.generated)):
            biases.append(self._ban(banned))
        if chunk.request.params.grammar:
            biases.append(self._ban(self._constraints[span.seat].banned_after(chunk.generated)))
        return biases

    def _ban(self, tokens: Set[int] | NDArray[np.intp], until_position: float = torch.inf) -> _Bias:
        ids = np.fromiter(tokens, np.intp) if isinstance(tokens, Set) else tokens
        known = self._device.upload(ids[ids < self._limits.vocabulary_size])
        return _Bias(
            known, torch.full(known.shape, -torch.inf, device=known.device), until_position
        )


def _has_penalties(params: SamplingParams) -> bool:
    return bool(
        params.repetition_penalty != 1 or params.presence_penalty or params.frequency_penalty
    )


def _noise_key(request: Request) -> int:
    """The prompt is in it so that prompts which share a seed do not share their luck."""
    identity = (
        f"{request.params.seed}/{request.choice}/".encode() + array("i", request.prompt).tobytes()
    )
    return int.from_bytes(blake2b(identity, digest_size=8).digest(), "little", signed=True)
