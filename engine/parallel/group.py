"""The collectives that a step needs."""

from torch import Tensor

from lockstep.engine.model.shard import Split
from lockstep.kernels.interface import Kernels


class RankGroup:
    """A group of one, for which every collective is already done."""

    description = "none"

    def can_be_recorded_by(self, kernels: Kernels) -> bool:
        return True

    def gather(self, buffer: Tensor, split: Split) -> None:
        """Fill in the other ranks' columns of `buffer`, given this rank's."""

    def add(self, buffer: Tensor) -> None:
        """Sum `buffer` over the ranks, in place."""

    def share(self, vector: Tensor) -> None:
        """Copy the leader's `vector` to every rank."""

    def leave(self) -> None:
        pass
