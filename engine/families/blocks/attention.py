"""Softmax attention, over cached keys and values or over cached latents."""

from dataclasses import dataclass, replace
from typing import Self

from lockstep.engine.distributed.shard import Shard, Split
from lockstep.engine.families.blocks.block import BlockSpec, MatrixShape, NormSpec
from lockstep.engine.families.rope import Rope
from lockstep.engine.families.stored import Stored, half_split
from lockstep.engine.kv_cache.spec import (
    AttentionCacheSpec,
    BlockStateCacheSpec,
    CacheSpec,
    LatentCacheSpec,
)
from lockstep.kernels.layout import Heads


@dataclass(frozen=True, kw_only=True)
class AttentionSpec(BlockSpec):
    """Attention with grouped queries."""

    query: Stored
    key: Stored
    value: Stored
    output: Stored
    query_heads: int
    key_value_heads: int
    head_size: int
    rope: Rope | None
    rotated_share: float = 1.0  # of each head's channels
    has_alibi: bool = False
    window: int | None = None
    scale: float | None = None  # of the scores; None is `head_size ** -0.5`
    softcap: float | None = None
    sinks: Stored | None = None
    gate: Stored | None = None  # the result is multiplied by its sigmoid
    has_qkv_bias: bool = False
    has_output_bias: bool = False
    head_norms: tuple[NormSpec, ...] = ()  # the queries', the keys', and perhaps the values'
    cache_of_layer: int | None = None  # whose keys and values it reads, having none of its own
    is_bidirectional: bool = False
    # Nothing reads a bidirectional layer's keys after its turn, so such layers share one cache.
    overwrites_first_cache: bool = False

    def __post_init__(self) -> None:
        if self.query_heads % self.key_value_heads:
            raise ValueError("num_key_value_heads must divide num_attention_heads")
        if self.head_size == 0 or self.rotated_channels % 2 or self.head_size % 2:
            raise ValueError(f"rope cannot pair the channels of a head of size {self.head_size}")
        factors = self.rope.long_factor if self.rope else ()
        if factors and len(factors) != self.rotated_channels // 2:
            raise ValueError(f"long_factor must have {self.rotated_channels // 2} entries")

    @property
    def rotated_channels(self) -> int:
        return int(self.head_size * self.rotated_share)

    @property
    def norms_all_heads(self) -> bool:
        """Whether each of `head_norms` spans all of its heads at once."""
        return False

    def with_partial_rope(self, share: float) -> Self:
        """Rope on the first `share` of each head. Call it once the weights and norms are named."""
        if share == 1:
            return self
        rotated = replace(self, rotated_share=share).rotated_channels

        def reordered(stored: Stored, heads: int) -> Stored:
            return stored.reordered(half_split(heads, self.head_size, rotated, False))

        counts = self.query_heads, self.key_value_heads
        norms = (
            replace(norm, stored=norm.stored and reordered(norm.stored, count))
            for norm, count in zip(
                self.head_norms, counts if self.norms_all_heads else (1, 1), strict=False
            )
        )
        return replace(
            self,
            query=reordered(self.query, self.query_heads),
            key=reordered(self.key, self.key_value_heads),
            head_norms=tuple(norms),
            rotated_share=share,
        )

    def query_columns(self, shard: Shard) -> Split:
        return shard.heads(self.query_heads, self.head_size)

    def key_value_columns(self, shard: Shard) -> slice:
        """This rank's keys. Ranks whose queries share a KV head each keep a copy of it."""
        read = shard.key_heads(self.query_heads, self.key_value_heads)
        return slice(read.start * self.head_size, read.stop * self.head_size)

    def heads(self, shard: Shard) -> Heads:
        mine, group_size = (
            shard.heads(self.query_heads, 1),
            self.query_heads // self.key_value_heads,
        )
        return Heads(
            queries=mine.width,
            key_values=len(shard.key_heads(self.query_heads, self.key_value_heads)),
            size=self.head_size,
            group_size=group_size,
            group_offset=mine.mine.start % group_size,
            window=self.window,
            scale=self.scale,
            softcap=self.softcap,
        )

    def matrices(self, hidden_size: int, shard: Shard) -> list[MatrixShape]:
        heads, size = self.heads(shard), self.head_size
        own = dict.fromkeys([self.key, self.value] if self.cache_of_layer is None else [])
        counts = [(each, heads.queries) for each in (self.query, self.gate) if each]
        counts += [(each, heads.key_values) for each in own]
        width = shard.columns(hidden_size).width
        return [
            *(
                MatrixShape(stored.name, count * size, hidden_size, is_qkv=True)
                for stored, count in counts
            ),
            MatrixShape(self.output.name, width, self.query_heads * size),
        ]

    def other_parameters(self, hidden_size: int, shard: Shard) -> int:
        *qkv, output = (each.outputs for each in self.matrices(hidden_size, shard))
        biases = sum(qkv) * self.has_qkv_bias + output * self.has_output_bias
        spans = (self.query_heads, self.key_value_heads) if self.norms_all_heads else (1, 1, 1)
        norms = zip(self.head_norms, spans, strict=False)
        gains = sum(norm.parameters(heads * self.head_size) for norm, heads in norms)
        sinks = self.heads(shard).queries * bool(self.sinks)
        return super().other_parameters(hidden_size, shard) + biases + gains + sinks

    def caches(self, shard: Shard) -> list[CacheSpec]:
        has_own = self.cache_of_layer is None and not self.overwrites_first_cache
        return [AttentionCacheSpec(self.heads(shard))] if has_own else []


@dataclass(frozen=True, kw_only=True)
class AllHeadNormAttentionSpec(AttentionSpec):
    """OLMo's and MiniMax's attention, with one norm over all queries and one over all keys."""

    @property
    def norms_all_heads(self) -> bool:
        return True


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
        return [*super().caches(shard), BlockStateCacheSpec(2 * inputs)]


@dataclass(frozen=True, kw_only=True)
class EagleAttentionSpec(AttentionSpec):
    """EAGLE-3's attention, which reads a token's normalised embedding beside the stream."""

    embedding_norm: NormSpec


@dataclass(frozen=True, kw_only=True)
class LatentAttentionSpec(BlockSpec):
    """DeepSeek's multi-head latent attention. Keys and values are made of one cached latent."""

    module: str  # the prefix of `q_a_proj`, `kv_b_proj` and the rest
    query_heads: int
    query_rank: int | None  # None if the queries are projected in one step
    latent_size: int
    plain_size: int  # a key's channels that do not rotate
    rope_size: int
    value_size: int
    rope: Rope
    is_rope_interleaved: bool
    scale: float
    inner_epsilon: float
    has_bias: bool = False

    def __post_init__(self) -> None:
        if self.rope_size % 2 or self.latent_size % 2:
            raise ValueError("qk_rope_head_dim and kv_lora_rank must be even")

    def heads(self, shard: Shard) -> Heads:
        """Every rank keeps the whole cache."""
        count = shard.heads(self.query_heads, 1).width
        return Heads(count, 1, self.latent_size, group_size=max(count, 1), scale=self.scale)

    def matrices(self, hidden_size: int, shard: Shard) -> list[MatrixShape]:
        queries = self.heads(shard).queries * (self.plain_size + self.rope_size)
        shapes = {
            "kv_a_proj_with_mqa": (self.latent_size + self.rope_size, hidden_size),
            "o_proj": (shard.columns(hidden_size).width, self.query_heads * self.value_size),
        }
        if rank := self.query_rank:
            shapes |= {"q_a_proj": (rank, hidden_size), "q_b_proj": (queries, rank)}
        else:
            shapes |= {"q_proj": (queries, hidden_size)}
        return [MatrixShape(f"{self.module}.{name}", *shape) for name, shape in shapes.items()]

    def other_parameters(self, hidden_size: int, shard: Shard) -> int:
        """`kv_b_proj` is among them: half of it is transposed, so it cannot stay quantised."""
        expansion = self.heads(shard).queries * (self.plain_size + self.value_size)
        gains = self.latent_size + (self.query_rank or 0)
        biases = (gains + self.rope_size + shard.columns(hidden_size).width) * self.has_bias
        own = expansion * self.latent_size + gains + biases
        return super().other_parameters(hidden_size, shard) + own

    def caches(self, shard: Shard) -> list[CacheSpec]:
        return [LatentCacheSpec(self.latent_size), LatentCacheSpec(self.rope_size)]
