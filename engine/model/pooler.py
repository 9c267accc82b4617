"""Turns each prompt's final states into one vector."""

import torch
from torch import Tensor

from lockstep.engine.families.heads import PoolingMode, PoolingSpec
from lockstep.engine.loading.loader import WeightLoader
from lockstep.engine.model.linear import Linear


class Pooler:
    """Rows are added in the order of their positions, so a prompt's neighbours change no bit."""

    def __init__(self, spec: PoolingSpec, loader: WeightLoader) -> None:
        self._spec = spec
        self._head = [Linear(each, loader) for each in spec.head]

    def rows(self, start: int, stop: int) -> range:
        """Which it reads, of the rows that end a prompt."""
        if self._spec.reads_every_token:
            return range(start, stop)
        return range(start, start + 1) if self._spec.modes == ("cls",) else range(stop - 1, stop)

    def __call__(self, states: Tensor, lengths: Tensor) -> Tensor:
        """states: the `rows` of all prompts, end to end. Gives `[prompts, width]` float32."""
        states = states.float()
        vectors = torch.cat([_pooled(mode, states, lengths) for mode in self._spec.modes], dim=1)
        for linear in self._head:
            vectors = linear(vectors)
        return vectors


def _pooled(mode: PoolingMode, states: Tensor, lengths: Tensor) -> Tensor:
    def reduced(rows: Tensor, operation: str = "sum") -> Tensor:
        return torch.segment_reduce(rows, operation, lengths=lengths, unsafe=True)

    ends, counts = lengths.cumsum(0), lengths[:, None].float()
    match mode:
        case "cls":
            return states[ends - lengths]
        case "lasttoken":
            return states[ends - 1]
        case "max":
            return reduced(states, "max")
        case "mean":
            return reduced(states) / counts
        case "mean_sqrt_len_tokens":
            return reduced(states) / counts.sqrt()
        case "weightedmean":
            starts = (ends - lengths).repeat_interleave(lengths, output_size=len(states))
            weights = torch.arange(1, len(states) + 1, device=states.device) - starts
            return reduced(states * weights[:, None]) / (counts * (counts + 1) / 2)
