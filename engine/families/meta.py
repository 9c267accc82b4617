"""Llama 2, CodeLlama and Llama 3, as Meta's own `params.json` describes them."""

from pydantic import ConfigDict, PositiveFloat, PositiveInt

from lockstep.engine.families.blocks.attention import AttentionSpec
from lockstep.engine.families.blocks.block import NormSpec
from lockstep.engine.families.blocks.feed_forward import MLPSpec
from lockstep.engine.families.family import Family, LayerCount
from lockstep.engine.families.rope import Rope
from lockstep.engine.families.spec import LayerSpec, ModelSpec
from lockstep.engine.families.stored import Stored, half_split

_LAYER = "layers.{layer}"
_CONTEXT_BY_THETA = {1e6: 16_384, 5e5: 8192}  # CodeLlama and Llama 3; it is stored nowhere
_SMALL_LLAMA_3_2_SIZES = (2048, 3072)  # they scale rope by 32, not 8


class MetaLlama(Family):
    model_config = ConfigDict(extra="forbid")  # any other key belongs to another architecture

    vocab_size: PositiveInt
    dim: PositiveInt
    n_layers: LayerCount
    n_heads: PositiveInt
    n_kv_heads: PositiveInt | None = None
    multiple_of: PositiveInt = 256
    ffn_dim_multiplier: PositiveFloat | None = None
    norm_eps: PositiveFloat = 1e-5
    rope_theta: PositiveFloat = 10_000.0
    use_scaled_rope: bool = False
    max_batch_size: int | None = None  # only sizes the cache of Meta's own code
    max_seq_len: PositiveInt | None = None

    @property
    def rope(self) -> Rope:
        if not self.use_scaled_rope:
            return Rope(rope_theta=self.rope_theta)
        return Rope(
            rope_type="llama3",
            rope_theta=self.rope_theta,
            factor=32 if self.dim in _SMALL_LLAMA_3_2_SIZES else 8,
            original_max_position_embeddings=8192,
        )

    def spec(self) -> ModelSpec:
        heads, size = self.n_heads, self.dim // self.n_heads
        groups = self.n_kv_heads or heads
        attention = AttentionSpec(
            norm=NormSpec(Stored(f"{_LAYER}.attention_norm"), self.norm_eps),
            query=Stored(f"{_LAYER}.attention.wq").reordered(half_split(heads, size, size)),
            key=Stored(f"{_LAYER}.attention.wk").reordered(half_split(groups, size, size)),
            value=Stored(f"{_LAYER}.attention.wv"),
            output=Stored(f"{_LAYER}.attention.wo"),
            query_heads=heads,
            key_value_heads=groups,
            head_size=size,
            rope=self.rope,
        )
        unrounded = int((self.ffn_dim_multiplier or 1) * (8 * self.dim // 3))
        mlp = MLPSpec(
            norm=NormSpec(Stored(f"{_LAYER}.ffn_norm"), self.norm_eps),
            gate=Stored(f"{_LAYER}.feed_forward.w1"),
            up=Stored(f"{_LAYER}.feed_forward.w3"),
            down=Stored(f"{_LAYER}.feed_forward.w2"),
            size=unrounded + -unrounded % self.multiple_of,
        )
        context = 131_072 if self.use_scaled_rope else _CONTEXT_BY_THETA.get(self.rope_theta, 4096)
        return ModelSpec(
            vocabulary_size=self.vocab_size,
            hidden_size=self.dim,
            context_length=self.max_seq_len or context,
            embedding=Stored("tok_embeddings"),
            layers=(LayerSpec((attention, mlp)),) * self.n_layers,
            final_norm=NormSpec(Stored("norm"), self.norm_eps),
            output_head=Stored("output"),
        )
