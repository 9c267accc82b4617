"""What the decoder asks of a block, and what it gives one."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import NamedTuple

from torch import Tensor

from lockstep.engine.distributed.group import RankGroup, Sharded
from lockstep.engine.model.activations import Activations, Buffer
from lockstep.kernels.interface import Kernels
from lockstep.kernels.layout import Heads
from lockstep.kernels.operands import Batch, Matrix


@dataclass(frozen=True)
class ForwardPass:
    """One step, as every block sees it."""

    kernels: Kernels
    group: RankGroup
    batch: Batch
    x: Activations
    hidden: Sharded  # [tokens, hidden_size]: the residual stream
    normed: Tensor  # [tokens, hidden_size]: the block's input
    _plans: dict[Heads, Batch] = field(default_factory=dict)

    def batch_for(self, heads: Heads) -> Batch:
        """`batch` with its attention planned, once for all layers with these heads."""
        if heads not in self._plans:
            self._plans[heads] = self.kernels.plan_attention(heads, self.batch)
        return self._plans[heads]


class Branch(NamedTuple):
    """What a block adds to the residual stream: `inputs Wᵀ`. A rank has its part of `inputs`."""

    inputs: Sharded
    weights: Matrix


class Block(ABC):
    """A block's weights on one rank, as attributes, beside the `Buffer`s that it works in.

    It is made from its spec and a `WeightLoader`. `cache` has a tensor for each of the spec's
    `caches`.
    """

    carried: tuple[Buffer, ...] = ()
    """The buffers that `write_cache` fills for `forward`."""

    def write_cache(self, step: ForwardPass, cache: list[Tensor]) -> None:  # noqa: B027
        """The work that every token needs, even one whose result is not wanted."""

    @abstractmethod
    def forward(self, step: ForwardPass, cache: list[Tensor]) -> Branch | None:
        """None if it has added its result to `step.hidden.mine` itself."""
