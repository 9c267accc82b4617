"""The decoder's working memory. Layers that ask for the same buffer share it."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from lockstep.engine.distributed.group import Sharded
from lockstep.engine.distributed.shard import Shard, Split
from lockstep.kernels.interface import Kernels


@dataclass(frozen=True)
class Buffer:
    """Describes a matrix with rows for each token. Its columns may be divided among the ranks."""

    name: str
    columns: int | Split
    dtype: torch.dtype | None = None  # None is the kernels' own
    rows_per_token: int = 1
    numbers_columns: bool = False  # whether each row holds 0, 1, 2 and so on, and never changes


class Activations:
    """The buffers of a step. `x[buffer]` is one's tensor, and `x.sharded(buffer)` its shares."""

    def __init__(self, matrices: dict[Buffer, Sharded]) -> None:
        self._matrices = matrices

    @classmethod
    def allocate(
        cls, buffers: Iterable[Buffer], shard: Shard, kernels: Kernels, tokens: int
    ) -> "Activations":
        def make(buffer: Buffer) -> Sharded:
            columns, rows = buffer.columns, tokens * buffer.rows_per_token
            split = columns if isinstance(columns, Split) else Split((0, columns), rank=0)
            is_gathered = shard.is_gathered and split.size > 1
            is_rank_major = is_gathered and kernels.reads_rank_major and split.is_regular
            shape = (split.size, rows, split.widest) if is_rank_major else (rows, split.total)
            dtype = buffer.dtype or kernels.activation_type
            matrix = torch.zeros(shape, dtype=dtype, device=kernels.device)
            if buffer.numbers_columns:
                matrix[:] = torch.arange(split.total, device=kernels.device)
            return Sharded(matrix, split)

        return cls({buffer: make(buffer) for buffer in dict.fromkeys(buffers)})

    @property
    def size_bytes(self) -> int:
        return sum(matrix.whole.nbytes for matrix in self._matrices.values())

    def __getitem__(self, buffer: Buffer) -> Tensor:
        return self._matrices[buffer].whole

    def sharded(self, buffer: Buffer) -> Sharded:
        return self._matrices[buffer]

    def first(self, tokens: int) -> "Activations":
        """The same memory, for a step of fewer tokens."""
        matrices = self._matrices.items()
        return Activations({key: it.first(tokens * key.rows_per_token) for key, it in matrices})

    def rows(self, tokens: range) -> "Activations":
        """The same memory, for some of the tokens. No matrix may be divided among ranks."""
        matrices, own = self._matrices.items(), slice(tokens.start, tokens.stop)
        return Activations({key: replace(it, whole=it.whole[own]) for key, it in matrices})

    def narrowed_to(self, tokens: Tensor, kept: Iterable[Buffer]) -> "Activations":
        """A step of just these `tokens`, whose rows move to the front of the `kept` buffers."""
        narrowed = self.first(len(tokens))
        for buffer in kept:
            narrowed[buffer].copy_(self[buffer].index_select(-2, tokens))
        return narrowed
