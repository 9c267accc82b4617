"""MiniMax-M2: Mixtral's names, with sigmoid routing and norms over all heads."""

from dataclasses import replace
from pathlib import Path
from typing import Literal

from pydantic import (
    Field,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from lockstep.engine.families.blocks.attention import (
    AllHeadNormAttentionSpec,
    AttentionSpec,
)
from lockstep.engine.families.blocks.feed_forward import RouterSpec
from lockstep.engine.families.llama import LAYER, Mixtral
from lockstep.engine.families.mtp import without_later_layers
from lockstep.engine.families.stored import Stored, TensorLayout
from lockstep.engine.text.conventions import Conventions


class MiniMaxM2(Mixtral):
    honours_partial_rope = True

    head_dim: PositiveInt = 128
    rope_theta: PositiveFloat = 5e6
    rms_norm_eps: PositiveFloat = 1e-6
    num_local_experts: PositiveInt = 256
    num_experts_per_tok: PositiveInt = 8
    rotary_dim: PositiveInt | None = None
    num_mtp_modules: NonNegativeInt = Field(0, le=64)
    use_qk_norm: Literal[True] = True
    qk_norm_type: Literal["per_layer"] = "per_layer"
    use_routing_bias: Literal[True] = True
    scoring_func: Literal["sigmoid"] = "sigmoid"
    shared_intermediate_size: Literal[0] = 0
    attn_type_list: list[Literal[1]] | None = None

    @model_validator(mode="after")
    def _count_rotated_channels(self) -> "MiniMaxM2":
        if self.rotary_dim and not self.partial_rotary_factor:
            self.partial_rotary_factor = self.rotary_dim / self.head_dim
        return self

    def layout(self) -> TensorLayout:
        return without_later_layers(super().layout(), self.num_hidden_layers, self.num_mtp_modules)

    def attention(self, layer: int) -> AttentionSpec:
        mixtral = replace(super().attention(layer), head_norms=self.qk_norms())
        return AllHeadNormAttentionSpec(**vars(mixtral))

    def router(self) -> RouterSpec:
        bias = Stored(f"{LAYER}.mlp", kind="e_score_correction_bias")
        return replace(super().router(), choice_bias=bias)

    def conventions(self, folder: Path) -> Conventions:
        return Conventions()
