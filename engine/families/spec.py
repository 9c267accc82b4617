"""A model as data: a spec for each layer, and what stands before and after them."""

from collections import Counter
from dataclasses import dataclass, field, replace
from typing import Literal

from lockstep.engine.distributed.shard import WHOLE, Shard
from lockstep.engine.families.blocks.attention import AttentionSpec
from lockstep.engine.families.blocks.block import BlockSpec, MatrixShape, NormSpec
from lockstep.engine.families.heads import LinearSpec, PoolingSpec
from lockstep.engine.families.stored import Stored, TensorLayout
from lockstep.engine.kv_cache.spec import CacheGroups
from lockstep.engine.multimodal.processors import ImageProcessor


@dataclass(frozen=True)
class LayerSpec:
    """Blocks, each of which reads what the one before it left."""

    blocks: tuple[BlockSpec, ...]
    output_scale: Stored | None = None  # one number, by which the stream is then multiplied


@dataclass(frozen=True, kw_only=True)
class ModelSpec:
    """All that the decoder needs to know of an architecture. The defaults are Llama's."""

    vocabulary_size: int
    hidden_size: int
    context_length: int  # what is served by default
    longest_length: int = 0  # that it was trained for, if that is more
    embedding: Stored
    layers: tuple[LayerSpec, ...]
    final_norm: NormSpec
    output_head: Stored | None
    pooling: PoolingSpec | None = None  # in place of an output head
    vision: "VisionSpec | None" = None
    is_post_norm: bool = False  # whether each block's norm also replaces the stream, as in BERT
    ties_embedding: bool = False
    embedding_scale: float = 1.0
    rounds_embedding_scale: bool = False  # to the working type, as Gemma's own code does
    position_embedding: Stored | None = None
    positions: int = 0  # its rows
    type_embedding: Stored | None = None  # for the first and the second text of a pair
    token_types: int = 0
    normalises_output_head: bool = False
    logit_softcap: float | None = None
    layout: TensorLayout = field(default_factory=TensorLayout)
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
        stretched = (each.rope.stretched_length for each in self.attention if each.rope)
        return max([self.context_length, self.longest_length, *stretched])

    @property
    def is_bidirectional(self) -> bool:
        return any(each.is_bidirectional for each in self.attention)

    @property
    def unbroken(self) -> Literal["prompts", "images"] | None:
        """What must be computed in one step, because its tokens meet each other."""
        if self.pooling and (self.is_bidirectional or self.pooling.modes != ("lasttoken",)):
            return "prompts"
        return "images" if self.vision and self.vision.are_tokens_bidirectional else None

    def longest_unbroken(self, context: int) -> int:
        """In tokens."""
        if self.vision and self.unbroken == "images":
            return self.vision.tower.context_length // self.vision.processor.merge_size**2
        return context if self.unbroken else 0

    def shard(self, rank: int, size: int, exact: bool = True) -> Shard:
        may_split = all(block.can_split_inputs for block in self.blocks) and not self.is_post_norm
        return Shard(rank, size, splits_inputs=may_split and size > 1 and not exact)

    def layers_of(self, shard: Shard) -> dict[int, LayerSpec]:
        """Those of its stage, by number."""
        layers = dict(list(enumerate(self.layers))[(first := shard.stage.start) : shard.stage.stop])
        if first and self.is_bidirectional:  # each stage has a first cache to overwrite
            attention, *rest = layers[first].blocks
            assert isinstance(attention, AttentionSpec)
            own = replace(attention, overwrites_first_cache=False)
            layers[first] = replace(layers[first], blocks=(own, *rest))
        return layers

    def blocks_of(self, shard: Shard) -> list[BlockSpec]:
        return [block for layer in self.layers_of(shard).values() for block in layer.blocks]

    def matrices(self, shard: Shard = WHOLE) -> list[MatrixShape]:
        """The weight matrices of its layers."""
        return [
            each._replace(name=each.name.format(layer=number, expert=0))
            for number, layer in self.layers_of(shard).items()
            for block in layer.blocks
            for each in block.matrices(self.hidden_size, shard)
        ]

    def token_tables(self, shard: Shard = WHOLE) -> list[MatrixShape]:
        """The embedding and the output head, if its stage has them."""
        head = self.embedding if self.ties_embedding else self.output_head
        tables = [self.embedding] * shard.stage.is_first + [head] * shard.stage.is_last
        width = shard.columns(self.vocabulary_size).width
        names = dict.fromkeys(each.name for each in tables if each)
        return [MatrixShape(name, width, self.hidden_size) for name in names]

    def parameters(self, shard: Shard = WHOLE) -> int:
        count = sum(each.size for each in self.matrices(shard) + self.token_tables(shard))
        count += sum(it.other_parameters(self.hidden_size, shard) for it in self.blocks_of(shard))
        count += sum(bool(layer.output_scale) for layer in self.layers_of(shard).values())
        if shard.stage.is_first:
            count += (self.positions + self.token_types) * self.hidden_size
        if shard.stage.is_last:
            count += sum(each.parameters for each in self.pooling.head) if self.pooling else 0
            count += self.final_norm.parameters(self.hidden_size)
        return count

    def cache_groups(self, shard: Shard = WHOLE) -> CacheGroups:
        return Counter(cache for block in self.blocks_of(shard) for cache in block.caches(shard))

    def cached_bytes(
        self, tokens: int, shard: Shard = WHOLE, float_bytes: int = 2, is_8_bit: bool = False
    ) -> float:
        """What the cache must hold for one sequence of `tokens`."""
        groups = self.cache_groups(shard).items()
        return sum(count * each.size_bytes(tokens, float_bytes, is_8_bit) for each, count in groups)

    def cached_bytes_per_token(
        self, shard: Shard = WHOLE, float_bytes: int = 2, is_8_bit: bool = False
    ) -> float:
        """What a token adds to that, until a window is full."""
        one, none = (self.cached_bytes(count, shard, float_bytes, is_8_bit) for count in (1, 0))
        return one - none


@dataclass(frozen=True, kw_only=True)
class MTPSpec(ModelSpec):
    """A multi-token-prediction head. Its stream begins as `merge([embedding; model's state])`."""

    embedding_norm: NormSpec
    state_norm: NormSpec
    merge: Stored


@dataclass(frozen=True, kw_only=True)
class EagleSpec(ModelSpec):
    """An EAGLE-3 head. Its stream begins as `merge` of the inputs of some of the model's layers."""

    tapped_layers: tuple[int, ...]
    model_size: int  # the model's hidden size
    merge: Stored
    stream_norm: NormSpec | None  # if the stream itself is normalised, and not what attention reads
    draft_vocabulary_size: int


@dataclass(frozen=True, kw_only=True)
class ProjectorSpec:
    """Turns each square of a tower's patches into one row of the language model's stream."""

    layer: int  # whose output it reads
    averages: bool = False  # or else the square's patches stand side by side
    merged_norm: NormSpec | None = None
    linears: tuple[LinearSpec, ...]


@dataclass(frozen=True, kw_only=True)
class VisionSpec:
    """A vision tower, and how its features enter the language model.

    The tower's embedding is a matrix for a patch's pixels, and its positions are a square.
    """

    tower: ModelSpec
    processor: ImageProcessor
    frames: int = 1  # copies of a still picture in each patch
    # The first reads the tower's final norm, and gives an image token's embedding. Any others
    # add to that token's stream, after one of the language model's layers each.
    projectors: tuple[ProjectorSpec, ...]
    are_tokens_bidirectional: bool = False  # whether a tile's tokens see each other
    mrope_section: tuple[int, ...] = ()  # how many of rope's pairs follow time, row and column
