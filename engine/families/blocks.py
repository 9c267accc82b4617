"""The kinds of block that a layer is made of, as data: their sizes, and where their weights are.

Each has a module in `engine/model/layers` that runs it. The defaults are Llama's.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import NamedTuple

from lockstep.engine.distributed.shard import Shard, Split
from lockstep.engine.families.rope import Rope
from lockstep.engine.families.stored import Stored
from lockstep.engine.kv_cache.spec import AttentionCacheSpec, CacheSpec, StateCacheSpec
from lockstep.kernels.layout import Activation, Heads


@dataclass(frozen=True)
class NormSpec:
    """RMSNorm, or with a bias, LayerNorm."""

    stored: Stored
    epsilon: float
    has_bias: bool = False
    gain_offset: float = 0.0  # added to the stored gain

    def parameters(self, width: int) -> int:
        return width * (1 + self.has_bias)


class MatrixShape(NamedTuple):
    """A rank's part of a weight matrix, or of a stack of experts, of which a token uses some."""

    outputs: int
    inputs: int
    copies: int = 1
    used: int = 1

    @property
    def size(self) -> int:
        return self.copies * self.outputs * self.inputs


@dataclass(frozen=True, kw_only=True)
class BlockSpec(ABC):
    """A block reads the normalised residual stream, and adds its result to that stream."""

    norm: NormSpec | None  # None in a parallel layer, to read what the block before it read

    can_split_inputs = True  # whether --no-exact may divide its last matrix by inputs

    @abstractmethod
    def matrices(self, hidden_size: int, shard: Shard) -> list[MatrixShape]:
        """Its weight matrices that may be quantised."""

    def other_parameters(self, hidden_size: int, shard: Shard) -> int:
        return self.norm.parameters(hidden_size) if self.norm else 0

    def caches(self, shard: Shard) -> list[CacheSpec]:
        return []


@dataclass(frozen=True, kw_only=True)
class AttentionSpec(BlockSpec):
    """Causal attention with grouped queries."""

    query: Stored
    key: Stored
    value: Stored
    output: Stored
    query_heads: int
    key_value_heads: int
    head_size: int
    rope: Rope
    rotated_share: float = 1.0  # of each head's channels
    has_alibi: bool = False
    window: int | None = None
    has_qkv_bias: bool = False
    has_output_bias: bool = False
    head_norms: tuple[NormSpec, NormSpec] | None = None  # the queries' and the keys'

    def __post_init__(self) -> None:
        if self.query_heads % self.key_value_heads:
            raise ValueError("num_key_value_heads must divide num_attention_heads")
        if self.head_size == 0 or self.head_size * self.rotated_share % 2 or self.head_size % 2:
            raise ValueError(f"rope cannot pair the channels of a head of size {self.head_size}")

    def query_columns(self, shard: Shard) -> Split:
        return shard.heads(self.query_heads, self.head_size)

    def key_value_columns(self, shard: Shard) -> slice:
        """This rank's keys. Ranks whose queries share a KV head each keep a copy of it."""
        queries, size = self.query_columns(shard), self.head_size
        group_width = self.query_heads // self.key_value_heads * size
        first = queries.mine.start // group_width
        end = -(-queries.mine.stop // group_width) if queries.width else first
        return slice(first * size, end * size)

    def heads(self, shard: Shard) -> Heads:
        queries, keys = self.query_columns(shard), self.key_value_columns(shard)
        size, group_size = self.head_size, self.query_heads // self.key_value_heads
        return Heads(
            queries=queries.width // size,
            key_values=(keys.stop - keys.start) // size,
            size=size,
            group_size=group_size,
            group_offset=queries.mine.start // size % group_size,
            window=self.window,
        )

    def matrices(self, hidden_size: int, shard: Shard) -> list[MatrixShape]:
        return [
            MatrixShape(self.heads(shard).qkv_width, hidden_size),
            MatrixShape(shard.columns(hidden_size).width, self.query_heads * self.head_size),
        ]

    def other_parameters(self, hidden_size: int, shard: Shard) -> int:
        qkv, output = self.matrices(hidden_size, shard)
        biases = qkv.outputs * self.has_qkv_bias + output.outputs * self.has_output_bias
        gains = sum(norm.parameters(self.head_size) for norm in self.head_norms or ())
        return super().other_parameters(hidden_size, shard) + biases + gains

    def caches(self, shard: Shard) -> list[CacheSpec]:
        return [AttentionCacheSpec(self.heads(shard))]


@dataclass(frozen=True, kw_only=True)
class FilteredAttentionSpec(AttentionSpec):
    """Yuan's attention, whose queries and keys are made of a token and the two before it."""

    filter: str  # the prefix of `conv1`, `conv2` and `output_layernorm`
    filter_width: int  # the first convolution halves it, and the second restores it

    def other_parameters(self, hidden_size: int, shard: Shard) -> int:
        whole, half = self.filter_width, self.filter_width // 2
        return super().other_parameters(hidden_size, shard) + 4 * whole * half + half + 2 * whole

    def caches(self, shard: Shard) -> list[CacheSpec]:
        """The state is two rows of each convolution's input."""
        inputs = self.filter_width + self.filter_width // 2
        return [*super().caches(shard), StateCacheSpec(2 * inputs)]


@dataclass(frozen=True, kw_only=True)
class MLPSpec(BlockSpec):
    """`down(activation(gate(x)) * up(x))`, or with no gate, `down(activation(up(x)))`."""

    gate: Stored | None
    up: Stored
    down: Stored
    size: int
    activation: Activation = "silu"

    def matrices(self, hidden_size: int, shard: Shard) -> list[MatrixShape]:
        return [
            MatrixShape((1 + bool(self.gate)) * shard.columns(self.size).width, hidden_size),
            MatrixShape(shard.columns(hidden_size).width, self.size),
        ]


@dataclass(frozen=True, kw_only=True)
class MoESpec(BlockSpec):
    """A mixture of gated experts, weighted by a softmax over those that the router chooses."""

    router: Stored
    expert: MLPSpec  # its names hold `{expert}`
    experts: int
    experts_per_token: int

    can_split_inputs = False

    def __post_init__(self) -> None:
        if self.experts_per_token > self.experts:
            raise ValueError("num_experts_per_tok exceeds the number of experts")

    def matrices(self, hidden_size: int, shard: Shard) -> list[MatrixShape]:
        shapes = self.expert.matrices(hidden_size, shard)
        return [each._replace(copies=self.experts, used=self.experts_per_token) for each in shapes]

    def other_parameters(self, hidden_size: int, shard: Shard) -> int:
        return super().other_parameters(hidden_size, shard) + self.experts * hidden_size
