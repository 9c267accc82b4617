"""GPT-2 and GPT-NeoX: LayerNorm, biases, and an MLP with no gate."""

from pathlib import Path
from typing import Literal

from pydantic import AliasChoices, Field, PositiveFloat, PositiveInt

from lockstep.engine.families.blocks.attention import AttentionSpec
from lockstep.engine.families.blocks.block import NormSpec
from lockstep.engine.families.blocks.feed_forward import MLPSpec
from lockstep.engine.families.family import Family, LayerCount
from lockstep.engine.families.keys import GELUS, Gelu, RopeKeys
from lockstep.engine.families.rope import Share
from lockstep.engine.families.spec import LayerSpec, ModelSpec
from lockstep.engine.families.stored import Rename, Stored, TensorLayout, grouped, stacked
from lockstep.engine.text.conventions import Conventions

_STORED_MASKS: Rename = (r"\.(attn|attention)\.(masked_)?bias$", None)


class GPT2(Family):
    vocab_size: PositiveInt = 50_257
    n_positions: PositiveInt = 1024
    n_embd: PositiveInt = 768
    n_layer: LayerCount = 12
    n_head: PositiveInt = 12
    n_inner: PositiveInt | None = None
    activation_function: Gelu = "gelu_new"
    layer_norm_epsilon: PositiveFloat = 1e-5
    scale_attn_weights: bool = True
    scale_attn_by_inverse_layer_idx: bool = False
    tie_word_embeddings: bool = True
    add_cross_attention: Literal[False] = False

    def spec(self) -> ModelSpec:
        return ModelSpec(
            vocabulary_size=self.vocab_size,
            hidden_size=self.n_embd,
            context_length=self.n_positions,
            embedding=Stored("wte"),
            position_embedding=Stored("wpe"),
            positions=self.n_positions,
            layers=tuple(map(self._layer, range(self.n_layer))),
            final_norm=self._norm("ln_f"),
            output_head=Stored("lm_head"),
            ties_embedding=self.tie_word_embeddings,
            layout=TensorLayout(((r"^transformer\.", ""), _STORED_MASKS), r"\.c_\w+\.weight$"),
        )

    def _layer(self, layer: int) -> LayerSpec:
        name, size = "h.{layer}", self.n_embd // self.n_head
        query, key, value = stacked(f"{name}.attn.c_attn", *[self.n_embd] * 3)
        scale = max(size, 1) ** -0.5 if self.scale_attn_weights else 1
        attention = AttentionSpec(
            norm=self._norm(f"{name}.ln_1"),
            query=query,
            key=key,
            value=value,
            output=Stored(f"{name}.attn.c_proj"),
            query_heads=self.n_head,
            key_value_heads=self.n_head,
            head_size=size,
            rope=None,
            scale=scale / (layer + 1) if self.scale_attn_by_inverse_layer_idx else scale,
            has_qkv_bias=True,
            has_output_bias=True,
        )
        mlp = MLPSpec(
            norm=self._norm(f"{name}.ln_2"),
            gate=None,
            up=Stored(f"{name}.mlp.c_fc"),
            down=Stored(f"{name}.mlp.c_proj"),
            size=self.n_inner or 4 * self.n_embd,
            activation=GELUS[self.activation_function],
            has_bias=True,
        )
        return LayerSpec((attention, mlp))

    def _norm(self, name: str) -> NormSpec:
        return NormSpec(Stored(name), self.layer_norm_epsilon, has_bias=True)

    def conventions(self, folder: Path) -> Conventions:
        return Conventions(prefix=())


class GPTNeoX(RopeKeys):
    honours_partial_rope = True

    vocab_size: PositiveInt
    hidden_size: PositiveInt
    intermediate_size: PositiveInt
    num_hidden_layers: LayerCount
    num_attention_heads: PositiveInt
    hidden_act: Gelu = "gelu"
    layer_norm_eps: PositiveFloat = 1e-5
    use_parallel_residual: bool = True
    attention_bias: bool = True
    tie_word_embeddings: bool = False
    rope_theta: PositiveFloat = Field(
        10_000.0, validation_alias=AliasChoices("rotary_emb_base", "rope_theta")
    )
    partial_rotary_factor: Share | None = Field(
        0.25, validation_alias=AliasChoices("rotary_pct", "partial_rotary_factor")
    )

    def spec(self) -> ModelSpec:
        name, heads = "gpt_neox.layers.{layer}", self.num_attention_heads
        size, share = self.hidden_size // heads, self.rope.partial_rotary_factor
        query, key, value = grouped(f"{name}.attention.query_key_value", heads, size, size, size)
        attention = AttentionSpec(
            norm=self._norm(f"{name}.input_layernorm"),
            query=query,
            key=key,
            value=value,
            output=Stored(f"{name}.attention.dense"),
            query_heads=heads,
            key_value_heads=heads,
            head_size=size,
            rope=self.rope,
            has_qkv_bias=self.attention_bias,
            has_output_bias=self.attention_bias,
        )
        mlp = MLPSpec(
            norm=self._norm(f"{name}.post_attention_layernorm"),
            is_parallel=self.use_parallel_residual,
            gate=None,
            up=Stored(f"{name}.mlp.dense_h_to_4h"),
            down=Stored(f"{name}.mlp.dense_4h_to_h"),
            size=self.intermediate_size,
            activation=GELUS[self.hidden_act],
            has_bias=True,
        )
        return ModelSpec(
            vocabulary_size=self.vocab_size,
            hidden_size=self.hidden_size,
            context_length=self.context_length,
            embedding=Stored("gpt_neox.embed_in"),
            layers=(LayerSpec((attention.with_partial_rope(share), mlp)),) * self.num_hidden_layers,
            final_norm=self._norm("gpt_neox.final_layer_norm"),
            output_head=Stored("embed_out"),
            ties_embedding=self.tie_word_embeddings,
            layout=TensorLayout(((r"^lm_head\.", "embed_out."), _STORED_MASKS)),
        )

    def _norm(self, name: str) -> NormSpec:
        return NormSpec(Stored(name), self.layer_norm_eps, has_bias=True)
