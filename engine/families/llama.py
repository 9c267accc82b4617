"""Llama, and the Mistral families, which keep its names."""

from dataclasses import replace
from pathlib import Path
from typing import ClassVar, Literal

from pydantic import (
    PositiveFloat,
    PositiveInt,
)

from lockstep.engine.families.blocks.attention import AttentionSpec
from lockstep.engine.families.blocks.block import BlockSpec, NormSpec
from lockstep.engine.families.blocks.feed_forward import (
    MLPSpec,
    MoESpec,
    RouterSpec,
)
from lockstep.engine.families.family import LayerCount
from lockstep.engine.families.keys import LayerType, RopeKeys, for_layer
from lockstep.engine.families.rope import Rope
from lockstep.engine.families.spec import LayerSpec, ModelSpec
from lockstep.engine.families.stored import Stored, TensorLayout
from lockstep.engine.text.conventions import Conventions

LAYER = "model.layers.{layer}"

# A multimodal checkpoint keeps its decoder under one of these, and so may one that was cut from it.
_DECODER_PREFIXES = TensorLayout(
    renames=(
        (r"^(model\.)?language_model\.lm_head\.", "lm_head."),
        (r"^(model\.)?(language|text)_model\.(model\.)?", "model."),
    )
)


def gated_mlp(module: str, size: int) -> MLPSpec:
    """An MLP with Llama's names, and no norm of its own."""
    gate, up, down = (Stored(f"{module}.{name}_proj") for name in ("gate", "up", "down"))
    return MLPSpec(norm=None, gate=gate, up=up, down=down, size=size)


class Llama(RopeKeys):
    """Llama's config. A family that differs from it overrides the part that differs."""

    vocab_size: PositiveInt
    hidden_size: PositiveInt
    intermediate_size: PositiveInt
    num_hidden_layers: LayerCount
    num_attention_heads: PositiveInt
    num_key_value_heads: PositiveInt | None = None
    head_dim: PositiveInt | None = None
    rms_norm_eps: PositiveFloat = 1e-6
    tie_word_embeddings: bool = False
    hidden_act: Literal["silu", "swish"] = "silu"
    attention_bias: bool = False
    mlp_bias: bool = False

    def spec(self) -> ModelSpec:
        return ModelSpec(
            vocabulary_size=self.vocab_size,
            hidden_size=self.hidden_size,
            context_length=self.context_length,
            embedding=Stored("model.embed_tokens"),
            layers=tuple(map(self.layer, range(self.num_hidden_layers))),
            final_norm=self.norm("model.norm"),
            output_head=Stored("lm_head"),
            ties_embedding=self.tie_word_embeddings,
            layout=self.layout(),
        )

    def layout(self) -> TensorLayout:
        return _DECODER_PREFIXES

    def norm(self, name: str) -> NormSpec:
        return NormSpec(Stored(name), self.rms_norm_eps)

    def qk_norms(self) -> tuple[NormSpec, ...]:
        return self.norm(f"{LAYER}.self_attn.q_norm"), self.norm(f"{LAYER}.self_attn.k_norm")

    def layer(self, layer: int) -> LayerSpec:
        return LayerSpec((self.mixer(layer), *self.feed_forward(layer)))

    def mixer(self, layer: int) -> BlockSpec:
        """The block that carries information between tokens."""
        attention = self.attention(layer)
        if not self.honours_partial_rope:
            return attention
        return attention.with_partial_rope(self.rope.partial_rotary_factor)

    def attention(self, layer: int) -> AttentionSpec:
        heads = self.num_attention_heads
        size = self.head_dim or self.hidden_size // heads
        return AttentionSpec(
            norm=self.norm(f"{LAYER}.input_layernorm"),
            query=Stored(f"{LAYER}.self_attn.q_proj"),
            key=Stored(f"{LAYER}.self_attn.k_proj"),
            value=Stored(f"{LAYER}.self_attn.v_proj"),
            output=Stored(f"{LAYER}.self_attn.o_proj"),
            query_heads=heads,
            key_value_heads=self.num_key_value_heads or heads,
            head_size=size,
            rope=self.rope,
            rotated_share=self.rope.partial_rotary_factor if self.honours_partial_rope else 1,
            has_qkv_bias=self.attention_bias,
            has_output_bias=self.attention_bias,
        )

    def feed_forward(self, layer: int) -> tuple[BlockSpec, ...]:
        return (self.mlp(),)

    def mlp(self) -> MLPSpec:
        norm = self.norm(f"{LAYER}.post_attention_layernorm")
        mlp = gated_mlp(f"{LAYER}.mlp", self.intermediate_size)
        return replace(mlp, norm=norm, has_bias=self.mlp_bias)


class WindowKeys(Llama):
    """A sliding window, in the layers that `layer_types` names, or else by the family's pattern."""

    honours_layer_types: ClassVar[bool] = True

    sliding_window: PositiveInt | None = 4096
    layer_types: list[LayerType] | None = None

    def slides_by_default(self, layer: int) -> bool:
        return True

    def slides(self, layer: int) -> bool:
        if not self.layer_types:
            return self.slides_by_default(layer)
        is_mixed = self.sliding_window and "full_attention" in self.layer_types
        if is_mixed and not self.honours_layer_types:
            raise ValueError("layer_types: this model type's window covers every layer")
        return for_layer(self.layer_types, layer, self.num_hidden_layers) == "sliding_attention"

    def attention(self, layer: int) -> AttentionSpec:
        window = self.sliding_window if self.slides(layer) else None
        return replace(super().attention(layer), window=window or None)


class Mistral(WindowKeys):
    def conventions(self, folder: Path) -> Conventions:
        return Conventions(chat_format="mistral")


class Ministral3(Mistral):
    honours_query_scaling = True
    honours_layer_types = False

    rope_parameters: Rope
    head_dim: PositiveInt | None = 128
    rms_norm_eps: PositiveFloat = 1e-5
    sliding_window: PositiveInt | None = None


class Mixtral(Mistral):
    rope_theta: PositiveFloat = 1e6
    rms_norm_eps: PositiveFloat = 1e-5
    sliding_window: PositiveInt | None = None
    num_local_experts: PositiveInt = 8
    num_experts_per_tok: PositiveInt = 2

    def layout(self) -> TensorLayout:
        names = {"w1": "gate_proj", "w3": "up_proj", "w2": "down_proj", "block_sparse_moe": "mlp"}
        return super().layout().then(*((rf"\.{old}\.", f".{new}.") for old, new in names.items()))

    def router(self) -> RouterSpec:
        return RouterSpec(stored=Stored(f"{LAYER}.mlp.gate"))

    def feed_forward(self, layer: int) -> tuple[BlockSpec, ...]:
        return (mixture(self, self.router(), self.num_local_experts, self.num_experts_per_tok),)


def mixture(
    family: Llama, router: RouterSpec, experts: int, chosen: int, size: int | None = None
) -> MoESpec:
    """Gated experts in the place of a family's MLP, and by default as wide."""
    expert = gated_mlp(f"{LAYER}.mlp.experts.{{expert}}", size or family.intermediate_size)
    return MoESpec(
        norm=family.mlp().norm,
        router=router,
        expert=expert,
        experts=experts,
        experts_per_token=chosen,
    )
