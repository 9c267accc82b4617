"""gpt-oss: sinks, a short window in every other layer, and clamped experts with biases."""

from dataclasses import replace
from typing import Literal

from pydantic import (
    Field,
    PositiveFloat,
    PositiveInt,
)

from lockstep.engine.families.blocks.attention import AttentionSpec
from lockstep.engine.families.blocks.block import BlockSpec
from lockstep.engine.families.blocks.feed_forward import RouterSpec
from lockstep.engine.families.llama import LAYER, WindowKeys, mixture
from lockstep.engine.families.rope import Rope
from lockstep.engine.families.stored import Stored, TensorLayout


class GptOss(WindowKeys):
    num_key_value_heads: PositiveInt | None = 8
    head_dim: PositiveInt | None = 64
    max_position_embeddings: PositiveInt = 131_072
    rope_theta: PositiveFloat = 150_000.0
    rope_parameters: Rope | None = Rope(
        rope_type="yarn", factor=32, truncate=False, original_max_position_embeddings=4096
    )
    rms_norm_eps: PositiveFloat = 1e-5
    attention_bias: bool = True
    sliding_window: PositiveInt | None = 128
    num_local_experts: PositiveInt = 128
    num_experts_per_tok: PositiveInt = 4
    swiglu_alpha: float = Field(1.702, ge=1.702, le=1.702)
    swiglu_limit: Literal[7] = 7

    def layout(self) -> TensorLayout:
        """Unquantised experts are transposed, and those in MXFP4 are not."""
        return replace(super().layout(), transposed=r"\.experts\.\w+_proj$", interleaves_gates=True)

    def slides_by_default(self, layer: int) -> bool:
        return layer % 2 == 0

    def attention(self, layer: int) -> AttentionSpec:
        return replace(super().attention(layer), sinks=Stored(f"{LAYER}.self_attn", kind="sinks"))

    def feed_forward(self, layer: int) -> tuple[BlockSpec, ...]:
        router = RouterSpec(stored=Stored(f"{LAYER}.mlp.router"), has_bias=True)
        moe = mixture(self, router, self.num_local_experts, self.num_experts_per_tok)
        return (replace(moe, expert=replace(moe.expert, activation="swigluoai", has_bias=True)),)
