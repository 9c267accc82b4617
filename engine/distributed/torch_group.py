"""Collectives through `torch.distributed`: NCCL between GPUs, and Gloo between CPUs."""

from typing import Any

import torch.distributed as dist
from torch import Tensor

from lockstep.engine.distributed.group import RankGroup, Sharded
from lockstep.kernels.interface import Kernels

# PyTorch 2.13 renamed it, and warns of the old name.
_all_gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)


class DistributedGroup(RankGroup):
    """A process group of `torch.distributed`: the ranks of one stage."""

    def __init__(self, ranks: range, rank: int, description: str, group: Any = None) -> None:
        """`ranks` and `rank` are numbered in the world, which is also the default `group`."""
        self.description = description
        self.rank, self.size = ranks.index(rank), len(ranks)
        self._first, self._group = ranks.start, group

    def all_gather(self, matrix: Sharded, to_leader: bool = False) -> None:
        if not matrix.is_rank_major:  # for the C++ kernels, or for heads that divide irregularly
            parts = Sharded.rank_major(matrix.whole, matrix.split)
            parts.mine.copy_(matrix.mine)
            self.all_gather(parts, to_leader)
            if self.rank == 0 or not to_leader:
                parts.unpack(matrix.whole)
        elif to_leader:
            gathered = None if self.rank else list(matrix.whole)
            dist.gather(matrix.whole[self.rank], gathered, self._first, self._group)
        else:
            _all_gather(matrix.whole.flatten(0, 1), matrix.whole[self.rank], group=self._group)

    def can_be_captured_by(self, kernels: Kernels) -> bool:
        return kernels.captures_pytorch

    def all_reduce(self, buffer: Tensor) -> None:
        dist.all_reduce(buffer, group=self._group)

    def broadcast(self, vector: Tensor) -> None:
        dist.broadcast(vector, self._first, self._group)
