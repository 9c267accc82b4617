"""Llama, and the families that keep its names: Mistral, Mixtral and Gemma."""

from dataclasses import replace
from pathlib import Path
from typing import Literal

from pydantic import PositiveFloat, PositiveInt

from lockstep.engine.families.family import Family
from lockstep.engine.families.rope import Rope
from lockstep.engine.families.spec import ModelSpec
from lockstep.engine.families.stored import Layout, Stored
from lockstep.engine.text.conventions import Conventions

LAYER = "model.layers.{layer}"
LAYOUT = Layout(
    embedding=Stored("model.embed_tokens"),
    attention_norm=Stored(f"{LAYER}.input_layernorm"),
    query=Stored(f"{LAYER}.self_attn.q_proj"),
    key=Stored(f"{LAYER}.self_attn.k_proj"),
    value=Stored(f"{LAYER}.self_attn.v_proj"),
    attention_output=Stored(f"{LAYER}.self_attn.o_proj"),
    mlp_norm=Stored(f"{LAYER}.post_attention_layernorm"),
    gate=Stored(f"{LAYER}.mlp.gate_proj"),
    up=Stored(f"{LAYER}.mlp.up_proj"),
    down=Stored(f"{LAYER}.mlp.down_proj"),
    final_norm=Stored("model.norm"),
    output_head=Stored("lm_head"),
)


LayerType = Literal["full_attention", "sliding_attention"]


def windowed(spec: ModelSpec, window: int | None, layer_types: list[LayerType] | None) -> ModelSpec:
    """Gives every layer the sliding window, or none. Without `layer_types`, every layer slides."""
    kinds = set(layer_types or ["sliding_attention"])
    if kinds == {"sliding_attention"}:
        return replace(spec, window=window)
    if len(kinds) > 1 and window and window < spec.longest_context:
        raise ValueError("a sliding_window in only some of the layers is not supported")
    return spec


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
        """Scaling that is added to a config by hand keeps the theta that was there."""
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
        """YaRN is added to a config to lengthen its context, often with no other change."""
        stretched = self.rope.stretched_length if self.rope.rope_type == "yarn" else 0
        return max(self.max_position_embeddings, stretched)


class Llama(RopeKeys):
    vocab_size: PositiveInt
    hidden_size: PositiveInt
    intermediate_size: PositiveInt
    num_hidden_layers: PositiveInt
    num_attention_heads: PositiveInt
    num_key_value_heads: PositiveInt | None = None
    head_dim: PositiveInt | None = None
    rms_norm_eps: PositiveFloat = 1e-6
    tie_word_embeddings: bool = False
    hidden_act: Literal["silu", "swish"] = "silu"
    attention_bias: bool = False
    mlp_bias: Literal[False] = False

    def spec(self) -> ModelSpec:
        return ModelSpec(
            layout=LAYOUT,
            vocabulary_size=self.vocab_size,
            hidden_size=self.hidden_size,
            mlp_size=self.intermediate_size,
            layers=self.num_hidden_layers,
            query_heads=self.num_attention_heads,
            key_value_heads=self.num_key_value_heads or self.num_attention_heads,
            head_size=self.head_dim or self.hidden_size // self.num_attention_heads,
            context_length=self.context_length,
            norm_epsilon=self.rms_norm_eps,
            ties_embedding=self.tie_word_embeddings,
            rope=self.rope,
            has_qkv_bias=self.attention_bias,
            has_output_bias=self.attention_bias,
        )


class Mistral(Llama):
    sliding_window: PositiveInt | None = 4096
    layer_types: list[LayerType] | None = None

    def spec(self) -> ModelSpec:
        return windowed(super().spec(), self.sliding_window, self.layer_types)

    def conventions(self, folder: Path) -> Conventions:
        return Conventions(chat_format="mistral")


class Mixtral(Mistral):
    rope_theta: PositiveFloat = 1e6
    rms_norm_eps: PositiveFloat = 1e-5
    sliding_window: PositiveInt | None = None
    num_local_experts: PositiveInt = 8
    num_experts_per_tok: PositiveInt = 2

    def spec(self) -> ModelSpec:
        gate, down, up = (
            Stored(f"{LAYER}.block_sparse_moe.experts.{{expert}}.w{n}") for n in (1, 2, 3)
        )
        return replace(
            super().spec(),
            layout=replace(
                LAYOUT, router=Stored(f"{LAYER}.block_sparse_moe.gate"), gate=gate, up=up, down=down
            ),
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
        return replace(
            super().spec(),
            activation="gelu_tanh",
            gain_offset=1.0,
            embedding_scale=self.hidden_size**0.5,
        )

    def conventions(self, folder: Path) -> Conventions:
        return Conventions(chat_format="gemma")
