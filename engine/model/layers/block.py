"""What the decoder asks of a block, and what it gives one."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from torch import Tensor

from lockstep.engine.distributed.group import RankGroup, Sharded
from lockstep.engine.distributed.shard import Shard
from lockstep.engine.model.activations import Activations, Buffer
from lockstep.kernels.interface import Kernels
from lockstep.kernels.layout import Heads
from lockstep.kernels.operands import Batch, Matrix


class RowInputs(NamedTuple):
    """What some models are told of a step's rows, beside their tokens and their `Batch`."""

    token_types: Tensor | None = None  # [tokens] int32
    image_rows: Tensor | None = None  # int64: the rows that are image tokens
    image_features: Tensor | None = None  # [projectors, image_rows, hidden_size]
    rope_places: Tensor | None = None  # [tokens, head_size] int64: each channel's position
    # For each adapter that changes the embedding: its slot, its rank there, and its rows.
    adapted_embeddings: tuple[tuple[int, int, Tensor], ...] = ()


NO_ROW_INPUTS = RowInputs()


@dataclass(frozen=True)
class ForwardPass:
    """One step, as every block sees it."""

    kernels: Kernels
    group: RankGroup
    shard: Shard
    tokens: Tensor
    batch: Batch
    window_tables: Mapping[int, Tensor]  # the block tables of each window that has its own
    x: Activations
    hidden: Sharded  # [tokens, hidden_size]: the residual stream
    normed: Tensor  # [tokens, hidden_size]: the block's input
    inputs: RowInputs = NO_ROW_INPUTS
    _plans: dict[Heads, Batch] = field(default_factory=dict)

    def batch_for(self, heads: Heads) -> Batch:
        """`batch` with its attention planned, once for all layers with these heads."""
        if heads not in self._plans:
            tables = self.window_tables.get(heads.window or 0, self.batch.block_tables)
            batch = replace(self.batch, block_tables=tables)
            self._plans[heads] = self.kernels.plan_attention(heads, batch)
        return self._plans[heads]


def embedding_buffer(hidden_size: int) -> Buffer:
    """The tokens' embeddings, which the decoder keeps if some block has this buffer."""
    return Buffer("embedded", hidden_size)


class Branch(ABC):
    """A block's result, short of its last operation, which can add to the stream as it writes."""

    @abstractmethod
    def write(self, step: ForwardPass, out: Tensor, adds: bool) -> None:
        """`out` is this rank's columns, or all of them if its matrix is divided by inputs."""


@dataclass(frozen=True)
class Projection(Branch):
    """`inputs Wᵀ`, where a rank has computed its own part of `inputs`."""

    inputs: Sharded
    weights: Matrix

    def write(self, step: ForwardPass, out: Tensor, adds: bool) -> None:
        kernels, inputs = step.kernels, self.inputs
        is_gathered = inputs.split.size > 1 and not step.shard.splits_inputs
        if is_gathered:
            step.group.all_gather(inputs)
        multiply = kernels.add_linear if adds else kernels.linear
        multiply(inputs.whole if is_gathered else inputs.mine, self.weights, out)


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
    def forward(self, step: ForwardPass, cache: list[Tensor]) -> Branch: ...
