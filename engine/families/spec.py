"""A model as data: a spec for each layer, and what stands before and after them."""

from collections import Counter
from dataclasses import dataclass

from lockstep.engine.distributed.shard import WHOLE, Shard
from lockstep.engine.families.blocks import AttentionSpec, BlockSpec, MatrixShape, NormSpec
from lockstep.engine.families.stored import Stored
from lockstep.engine.kv_cache.spec import CacheGroups


@dataclass(frozen=True)
class LayerSpec:
    """Blocks, each of which reads what the one before it left, or if parallel, the same input."""

    blocks: tuple[BlockSpec, ...]
    is_parallel: bool = False


@dataclass(frozen=True, kw_only=True)
class ModelSpec:
    """All that the decoder needs to know of an architecture. The defaults are Llama's."""

    vocabulary_size: int
    hidden_size: int
    context_length: int  # what is served by default
    embedding: Stored
    layers: tuple[LayerSpec, ...]
    final_norm: NormSpec
    output_head: Stored
    ties_embedding: bool = False
    embedding_scale: float = 1.0
    normalises_output_head: bool = False
    unused: tuple[str, ...] = ()  # tensors that some releases store, and their code never reads

    @property
    def blocks(self) -> list[BlockSpec]:
        return [block for layer in self.layers for block in layer.blocks]

    @property
    def attention(self) -> list[AttentionSpec]:
        return [block for block in self.blocks if isinstance(block, AttentionSpec)]

    @property
    def longest_context(self) -> int:
        """The longest context that may be asked for.

        A config with linear scaling may give the length before it or after it, and does not say
        which. Only the operator can know that the longer one is safe.
        """
        return max([self.context_length, *(each.rope.stretched_length for each in self.attention)])

    def shard(self, rank: int, size: int, exact: bool = True) -> Shard:
        may_split = all(block.can_split_inputs for block in self.blocks)
        return Shard(rank, size, splits_inputs=may_split and size > 1 and not exact)

    def matrices(self, shard: Shard = WHOLE) -> list[MatrixShape]:
        """The weight matrices of all layers."""
        return [each for block in self.blocks for each in block.matrices(self.hidden_size, shard)]

    def token_tables(self, shard: Shard = WHOLE) -> list[MatrixShape]:
        """The embedding and the output head."""
        table = MatrixShape(shard.columns(self.vocabulary_size).width, self.hidden_size)
        return [table] * (1 if self.ties_embedding else 2)

    def parameters(self, shard: Shard = WHOLE) -> int:
        matrices = sum(each.size for each in self.matrices(shard) + self.token_tables(shard))
        others = sum(block.other_parameters(self.hidden_size, shard) for block in self.blocks)
        return matrices + others + self.final_norm.parameters(self.hidden_size)

    def cache_groups(self, shard: Shard = WHOLE) -> CacheGroups:
        return Counter(cache for block in self.blocks for cache in block.caches(shard))

    def cached_bytes_per_token(
        self, shard: Shard = WHOLE, float_bytes: int = 2, is_int8: bool = False
    ) -> float:
        groups = self.cache_groups(shard).items()
        return sum(layers * each.bytes_per_token(float_bytes, is_int8) for each, layers in groups)
