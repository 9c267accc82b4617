"""Llama, and the families that keep its names: Mistral, Mixtral and Gemma."""

from dataclasses import replace
from pathlib import Path
from typing import Literal

from pydantic import PositiveFloat, PositiveInt

from lockstep.engine.families.blocks import AttentionSpec, BlockSpec, MLPSpec, MoESpec, NormSpec
from lockstep.engine.families.family import Family, LayerCount
from lockstep.engine.families.rope import Rope
from lockstep.engine.families.spec import LayerSpec, ModelSpec
from lockstep.engine.families.stored import Stored
from lockstep.engine.text.conventions import Conventions

LAYER = "model.layers.{layer}"

LayerType = Literal["full_attention", "sliding_attention"]


class RopeKeys(Family):
    """Rope in the old spelling and in the new."""

    max_position_embeddings: PositiveInt = 2048
    original_max_position_embeddings: PositiveInt | None = None
    rope_theta: PositiveFloat = 10_000.0
    rope_scaling: Rope | None = None
    rope_parameters: Rope | None = None
    partial_rotary_factor: Literal[1] | None = None

    @property
    def rope(self) -> Rope:
        """The rope. Scaling that is added to a config by hand keeps the theta that was there."""
        stated = [
            rope.model_dump(exclude_unset=True)
            for rope in (self.rope_scaling, self.rope_parameters)
            if rope and rope.model_fields_set
        ]
        thetas = (keys["rope_theta"] for keys in stated if "rope_theta" in keys)
        keys = next(iter(stated), {}) | {"rope_theta": next(thetas, self.rope_theta)}
        if self.original_max_position_embeddings:
            keys["original_max_position_embeddings"] = self.original_max_position_embeddings
        return Rope(**keys).for_trained_length(self.max_position_embeddings)

    @property
    def context_length(self) -> int:
        """The default context. YaRN is added to lengthen it, often with no other change."""
        stretched = self.rope.stretched_length if self.rope.rope_type == "yarn" else 0
        return max(self.max_position_embeddings, stretched)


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
    mlp_bias: Literal[False] = False

    def spec(self) -> ModelSpec:
        layers = range(self.num_hidden_layers)
        return ModelSpec(
            vocabulary_size=self.vocab_size,
            hidden_size=self.hidden_size,
            context_length=self.context_length,
            embedding=Stored("model.embed_tokens"),
            layers=tuple(LayerSpec((self.attention(at), self.feed_forward(at))) for at in layers),
            final_norm=self.norm("model.norm"),
            output_head=Stored("lm_head"),
            ties_embedding=self.tie_word_embeddings,
        )

    def norm(self, name: str) -> NormSpec:
        return NormSpec(Stored(name), self.rms_norm_eps)

    def attention(self, layer: int) -> AttentionSpec:
        return AttentionSpec(
            norm=self.norm(f"{LAYER}.input_layernorm"),
            query=Stored(f"{LAYER}.self_attn.q_proj"),
            key=Stored(f"{LAYER}.self_attn.k_proj"),
            value=Stored(f"{LAYER}.self_attn.v_proj"),
            output=Stored(f"{LAYER}.self_attn.o_proj"),
            query_heads=self.num_attention_heads,
            key_value_heads=self.num_key_value_heads or self.num_attention_heads,
            head_size=self.head_dim or self.hidden_size // self.num_attention_heads,
            rope=self.rope,
            has_qkv_bias=self.attention_bias,
            has_output_bias=self.attention_bias,
        )

    def feed_forward(self, layer: int) -> BlockSpec:
        return self.mlp()

    def mlp(self) -> MLPSpec:
        return MLPSpec(
            norm=self.norm(f"{LAYER}.post_attention_layernorm"),
            gate=Stored(f"{LAYER}.mlp.gate_proj"),
            up=Stored(f"{LAYER}.mlp.up_proj"),
            down=Stored(f"{LAYER}.mlp.down_proj"),
            size=self.intermediate_size,
        )


class WindowKeys(Llama):
    """A sliding window, in the layers that `layer_types` names, or else in all."""

    sliding_window: PositiveInt | None = 4096
    layer_types: list[LayerType] | None = None

    def slides(self, layer: int) -> bool:
        return not self.layer_types or self.layer_types[layer] == "sliding_attention"

    def attention(self, layer: int) -> AttentionSpec:
        if self.layer_types and len(self.layer_types) != self.num_hidden_layers:
            raise ValueError("layer_types must have an entry for each layer")
        window = self.sliding_window if self.slides(layer) else None
        return replace(super().attention(layer), window=window or None)


class Mistral(WindowKeys):
    def conventions(self, folder: Path) -> Conventions:
        return Conventions(chat_format="mistral")


class Mixtral(Mistral):
    rope_theta: PositiveFloat = 1e6
    rms_norm_eps: PositiveFloat = 1e-5
    sliding_window: PositiveInt | None = None
    num_local_experts: PositiveInt = 8
    num_experts_per_tok: PositiveInt = 2

    def feed_forward(self, layer: int) -> BlockSpec:
        name, mlp = f"{LAYER}.block_sparse_moe", self.mlp()
        gate, down, up = (Stored(f"{name}.experts.{{expert}}.w{n}") for n in (1, 2, 3))
        return MoESpec(
            norm=mlp.norm,
            router=Stored(f"{name}.gate"),
            expert=replace(mlp, norm=None, gate=gate, up=up, down=down),
            experts=self.num_local_experts,
            experts_per_token=self.num_experts_per_tok,
        )


class Gemma(Llama):
    head_dim: PositiveInt | None = 256
    tie_word_embeddings: bool = True
    hidden_act: Literal["gelu", "gelu_pytorch_tanh"] = "gelu"  # type: ignore[assignment]  # both mean tanh
    hidden_activation: Literal["gelu_pytorch_tanh"] | None = None
    use_bidirectional_attention: Literal[False] | None = None

    def spec(self) -> ModelSpec:
        return replace(super().spec(), embedding_scale=self.hidden_size**0.5)

    def norm(self, name: str) -> NormSpec:
        return replace(super().norm(name), gain_offset=1.0)

    def mlp(self) -> MLPSpec:
        return replace(super().mlp(), activation="gelu_tanh")

    def conventions(self, folder: Path) -> Conventions:
        return Conventions(chat_format="gemma")
