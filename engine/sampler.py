"""Chooses tokens and reports log-probabilities, for every caller, with each request's own settings.

Nothing here remembers a draw. The noise is a function of the seed, the choice, the position and
the token, and penalties are counted afresh from the tokens so far. A request therefore gets the
same tokens whatever runs beside it, and wherever it resumes.
"""

from hashlib import blake2b

import torch
from torch import Tensor

from lockstep.engine.devices.device import Device
from lockstep.engine.limits import ModelLimits
from lockstep.engine.readout import Readout
from lockstep.engine.request import Request, SamplingParams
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
    def __init__(
        self, kernels: Kernels, device: Device, limits: ModelLimits, seats: int, token_count: int
    ) -> None:
        """Ids from `token_count` on pad the model's vocabulary. They have no text to be drawn."""
        self.table = SamplingTable.allocate(seats, limits.max_model_len, kernels.device)
        self._kernels = kernels
        self._device = device
        self._limits = limits
        self._token_count = min(token_count, limits.vocabulary_size)

    @property
    def size_bytes(self) -> int:
        """The history, and at times two copies of the logits."""
        return (
            self.table.history.nbytes
            + 2 * 4 * len(self.table.history) * self._limits.vocabulary_size
        )

    def configure(self, seat: int, request: Request) -> None:
        for name in _COPIED_SETTINGS:
            getattr(self.table, name)[seat].fill_(getattr(request.params, name))
        self.table.prompt_length[seat].fill_(len(request.prompt))
        self.table.noise_key[seat].fill_(_noise_key(request.params.seed, request.choice))

    def sample(self, logits: Tensor, chunks: list[Chunk]) -> Readout:
        """Draw each chunk's next token into its seat's history. `logits` is left as it is."""
        places = [[chunk.span.seat for chunk in chunks], [chunk.span.stop - 1 for chunk in chunks]]
        seats, positions = self._device.upload(places)
        tokens = torch.empty_like(seats)
        scores = self._adjust(logits, chunks, seats, positions)
        self._kernels.sample(scores[:, : self._token_count], seats, positions, self.table, tokens)
        self.table.history[seats, positions + 1] = tokens
        wanted = [chunk.request.params.logprobs for chunk in chunks]
        return Readout.begin(self._kernels, self._device, logits, tokens, wanted)

    def score(self, logits: Tensor, chunk: Chunk, positions: range) -> Readout:
        """The prompt tokens that follow `positions`, with their log-probabilities."""
        tokens = self.table.history[chunk.span.seat, positions.start + 1 : positions.stop + 1]
        wanted = [chunk.request.params.prompt_logprobs] * len(tokens)
        # A copy: by the time it is read, the seat may be another request's.
        return Readout.begin(self._kernels, self._device, logits, tokens.clone(), wanted)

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
            rows, tokens = self._device.upload(list(biases)).T
            scores[rows, tokens] += self._device.upload(list(biases.values()), torch.float32)
        if penalised:
            self._kernels.penalise(scores, seats, positions, self.table)
        return scores

    def _biases(self, chunk: Chunk) -> dict[int, float]:
        params = chunk.request.params
        if chunk.span.stop - len(chunk.request.prompt) >= params.min_tokens:
            return params.logit_bias
        return params.logit_bias | dict.fromkeys(self._limits.stop_tokens(params), -torch.inf)


def _has_penalties(params: SamplingParams) -> bool:
    return bool(
        params.repetition_penalty != 1 or params.presence_penalty or params.frequency_penalty
    )


def _noise_key(seed: int, choice: int) -> int:
    digest = blake2b(f"{seed}/{choice}".encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little", signed=True)
