"""The collectives that a step needs, and the matrices that they gather."""

from dataclasses import dataclass, replace
from itertools import pairwise

import torch
from torch import Tensor
from torch.nn.functional import pad

from lockstep.engine.distributed.shard import Split
from lockstep.kernels.interface import Kernels


@dataclass(frozen=True)
class Sharded:
    """A matrix of which each rank computes some columns.

    If it is rank-major, each rank's columns lie together, and a collective needs no copy of them.
    """

    whole: Tensor  # [rows, columns], or rank-major: [ranks, rows, split.widest]
    split: Split

    @classmethod
    def rank_major(cls, like: Tensor, split: Split) -> "Sharded":
        """Room for the row-major matrix `like`."""
        return cls(like.new_empty(split.size, len(like), split.widest), split)

    @property
    def is_rank_major(self) -> bool:
        return self.whole.dim() == 3

    @property
    def mine(self) -> Tensor:
        """`[rows, this rank's columns]`"""
        if self.is_rank_major:
            return self.whole[self.split.rank, :, : self.split.width]
        return self.whole[:, self.split.mine]

    def first(self, rows: int) -> "Sharded":
        """A matrix of fewer rows in the same memory, with no gap between the ranks' parts."""
        if not self.is_rank_major:
            return replace(self, whole=self.whole[:rows])
        ranks, _, share = self.whole.shape
        packed = self.whole.flatten()[: ranks * rows * share]
        return replace(self, whole=packed.view(ranks, rows, share))

    def laid_out(self, rows: Tensor) -> Tensor:
        """Some row-major `rows`, in this matrix's layout."""
        if not self.is_rank_major:
            return rows
        ranks, _, share = self.whole.shape
        padded = pad(rows, (0, ranks * share - rows.shape[1]))
        return padded.view(len(rows), ranks, share).transpose(0, 1)

    def unpack(self, out: Tensor) -> None:
        """Copy a rank-major matrix to a row-major one."""
        parts = zip(self.whole, pairwise(self.split.edges), strict=True)
        torch.cat([part[:, : stop - start] for part, (start, stop) in parts], 1, out=out)


class RankGroup:
    """A group of one, for which every collective is already done."""

    description = "none"

    def can_be_captured_by(self, kernels: Kernels) -> bool:
        return True

    def all_gather(self, matrix: Sharded, to_leader: bool = False) -> None:
        """Fill in the other ranks' columns, given this rank's: on every rank, or on the leader."""

    def all_reduce(self, buffer: Tensor) -> None:
        """Sum `buffer` over the ranks, in place."""

    def broadcast(self, vector: Tensor) -> None:
        """Copy the leader's `vector` to every rank."""
