"""Llama 2, CodeLlama and Llama 3, as Meta's own `params.json` describes them."""

from pydantic import ConfigDict, PositiveFloat, PositiveInt

from lockstep.engine.families.family import Family
from lockstep.engine.families.rope import Rope
from lockstep.engine.families.spec import ModelSpec
from lockstep.engine.families.stored import Layout, Stored, half_split

_LAYER = "layers.{layer}"
_CONTEXT_BY_THETA = {1e6: 16_384, 5e5: 8192}  # CodeLlama and Llama 3; it is stored nowhere
_SMALL_LLAMA_3_2_SIZES = (2048, 3072)  # they scale rope by 32, not 8


class MetaLlama(Family):
    model_config = ConfigDict(extra="forbid")  # any other key belongs to another architecture

    vocab_size: PositiveInt
    dim: PositiveInt
    n_layers: PositiveInt
    n_heads: PositiveInt
    n_kv_heads: PositiveInt | None = None
    multiple_of: PositiveInt = 256
    ffn_dim_multiplier: PositiveFloat | None = None
    norm_eps: PositiveFloat = 1e-5
    rope_theta: PositiveFloat = 10_000.0
    use_scaled_rope: bool = False
    max_batch_size: int | None = None  # only sizes the cache of Meta's own code
    max_seq_len: PositiveInt | None = None

    def spec(self) -> ModelSpec:
        heads, groups, size = (
            self.n_heads,
            self.n_kv_heads or self.n_heads,
            self.dim // self.n_heads,
        )
        layout = Layout(
            embedding=Stored("tok_embeddings"),
            attention_norm=Stored(f"{_LAYER}.attention_norm"),
            query=Stored(f"{_LAYER}.attention.wq").reordered(half_split(heads, size, size)),
            key=Stored(f"{_LAYER}.attention.wk").reordered(half_split(groups, size, size)),
            value=Stored(f"{_LAYER}.attention.wv"),
            attention_output=Stored(f"{_LAYER}.attention.wo"),
            mlp_norm=Stored(f"{_LAYER}.ffn_norm"),
            gate=Stored(f"{_LAYER}.feed_forward.w1"),
            up=Stored(f"{_LAYER}.feed_forward.w3"),
            down=Stored(f"{_LAYER}.feed_forward.w2"),
            final_norm=Stored("norm"),
            output_head=Stored("output"),
        )
        rope, context = (
            Rope(rope_theta=self.rope_theta),
            _CONTEXT_BY_THETA.get(self.rope_theta, 4096),
        )
        if self.use_scaled_rope:
            factor = 32 if self.dim in _SMALL_LLAMA_3_2_SIZES else 8
            rope = Rope(
                rope_type="llama3",
                rope_theta=self.rope_theta,
                factor=factor,
                original_max_position_embeddings=8192,
            )
            context = 131_072
        unrounded = int((self.ffn_dim_multiplier or 1) * (8 * self.dim // 3))
        return ModelSpec(
            layout=layout,
            vocabulary_size=self.vocab_size,
            hidden_size=self.dim,
            mlp_size=unrounded + -unrounded % self.multiple_of,
            layers=self.n_layers,
            query_heads=heads,
            key_value_heads=groups,
            head_size=size,
            context_length=self.max_seq_len or context,
            norm_epsilon=self.norm_eps,
            rope=rope,
        )
