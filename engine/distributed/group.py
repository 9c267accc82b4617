"""The collectives that a step needs."""

from torch import Tensor

from lockstep.engine.distributed.sharded import Sharded
from lockstep.kernels.interface import Kernels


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

    def leave(self) -> None:
        pass
