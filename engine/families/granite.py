"""Granite 3, its mixtures of experts, and Granite 4's hybrids."""

from dataclasses import replace
from typing import Literal

from pydantic import (
    AliasChoices,
    Field,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
)

from lockstep.engine.families.blocks.attention import AttentionSpec
from lockstep.engine.families.blocks.block import BlockSpec, NormSpec
from lockstep.engine.families.blocks.feed_forward import RouterSpec
from lockstep.engine.families.keys import (
    HybridLayerType,
    UnlimitedStep,
    for_layer,
)
from lockstep.engine.families.llama import LAYER, Llama, mixture
from lockstep.engine.families.mamba import mamba2
from lockstep.engine.families.spec import ModelSpec
from lockstep.engine.families.stored import Stored, TensorLayout, stacked


class Granite(Llama):
    """Llama with four multipliers, none of which costs an operation or changes a 16-bit weight.

    The stream is kept divided by `residual_multiplier`, which only the norms' epsilon can tell.
    """

    embedding_multiplier: PositiveFloat = 1.0
    residual_multiplier: PositiveFloat = 1.0
    attention_multiplier: PositiveFloat = 1.0
    logits_scaling: PositiveFloat = 1.0

    def spec(self) -> ModelSpec:
        llama = super().spec()
        return replace(
            llama,
            embedding_scale=self.embedding_multiplier / self.residual_multiplier,
            final_norm=replace(llama.final_norm, gain_scale=1 / self.logits_scaling),
        )

    def norm(self, name: str) -> NormSpec:
        return NormSpec(Stored(name), self.rms_norm_eps / self.residual_multiplier**2)

    def attention(self, layer: int) -> AttentionSpec:
        return replace(super().attention(layer), scale=self.attention_multiplier)


class GraniteMoe(Granite):
    num_local_experts: NonNegativeInt = 8
    num_experts_per_tok: NonNegativeInt = 2

    def layout(self) -> TensorLayout:
        return (
            super()
            .layout()
            .then(
                (r"\.block_sparse_moe\.", ".mlp."),
                (r"\.mlp\.input_linear\.weight$", ".mlp.experts.gate_up_proj"),
                (r"\.mlp\.output_linear\.weight$", ".mlp.experts.down_proj"),
                (r"\.router\.layer\.", ".router."),
            )
        )

    def feed_forward(self, layer: int) -> tuple[BlockSpec, ...]:
        router = RouterSpec(stored=Stored(f"{LAYER}.mlp.router"))
        return (mixture(self, router, self.num_local_experts, self.num_experts_per_tok),)


class GraniteMoeHybrid(GraniteMoe):
    shared_intermediate_size: PositiveInt = 1024
    position_embedding_type: Literal["rope", "nope"] | None = None
    normalization_function: Literal["rmsnorm"] = "rmsnorm"
    layer_types: list[HybridLayerType] | None = Field(
        None, validation_alias=AliasChoices("layer_types", "layers_block_type")
    )
    mamba_n_heads: PositiveInt = 128
    mamba_n_groups: PositiveInt = 1
    mamba_d_state: PositiveInt = 256
    mamba_d_conv: PositiveInt = 4
    mamba_expand: PositiveInt = 2
    mamba_conv_bias: bool = True
    mamba_proj_bias: bool = False
    time_step_limit: UnlimitedStep = None

    def mixer(self, layer: int) -> BlockSpec:
        types, attention = self.layer_types, self.attention(layer)
        if types and for_layer(types, layer, self.num_hidden_layers) == "full_attention":
            return (
                attention
                if self.position_embedding_type == "rope"
                else replace(attention, rope=None)
            )
        return mamba2(
            f"{LAYER}.mamba",
            self.norm(f"{LAYER}.input_layernorm"),
            heads=self.mamba_n_heads,
            head_size=self.mamba_expand * self.hidden_size // self.mamba_n_heads,
            groups=self.mamba_n_groups,
            state_size=self.mamba_d_state,
            conv_taps=self.mamba_d_conv,
            epsilon=self.rms_norm_eps,
            has_conv_bias=self.mamba_conv_bias,
            has_bias=self.mamba_proj_bias,
        )

    def feed_forward(self, layer: int) -> tuple[BlockSpec, ...]:
        name, size = f"{LAYER}.shared_mlp", self.shared_intermediate_size
        gate, up = stacked(f"{name}.input_linear", size, size)
        mlp = replace(self.mlp(), gate=gate, up=up, down=Stored(f"{name}.output_linear"), size=size)
        if not self.num_local_experts:
            return (mlp,)
        return *super().feed_forward(layer), replace(mlp, norm=None, is_parallel=True)
