"""Phi-3, Phi-3.5 and Phi-4: Llama with fused matrices."""

from dataclasses import replace
from typing import Any, Literal

from pydantic import (
    PositiveFloat,
    PositiveInt,
    field_validator,
)

from lockstep.engine.families.blocks.attention import AttentionSpec
from lockstep.engine.families.blocks.feed_forward import MLPSpec
from lockstep.engine.families.llama import LAYER, WindowKeys
from lockstep.engine.families.stored import stacked


class Phi3(WindowKeys):
    honours_partial_rope = True
    honours_layer_types = False

    max_position_embeddings: PositiveInt = 4096
    original_max_position_embeddings: PositiveInt | None = 4096
    rms_norm_eps: PositiveFloat = 1e-5
    sliding_window: PositiveInt | None = None
    attention_bias: Literal[False] = False
    mlp_bias: Literal[False] = False

    @field_validator("rope_scaling", "rope_parameters", mode="before")
    @classmethod
    def _accept_old_names_of_longrope(cls, rope: Any) -> Any:
        is_old = isinstance(rope, dict) and rope.get("rope_type", rope.get("type")) in (
            "su",
            "yarn",
        )
        return rope | {"rope_type": "longrope"} if is_old else rope

    def attention(self, layer: int) -> AttentionSpec:
        llama = super().attention(layer)
        counts = llama.query_heads, llama.key_value_heads, llama.key_value_heads
        heights = (count * llama.head_size for count in counts)
        query, key, value = stacked(f"{LAYER}.self_attn.qkv_proj", *heights)
        return replace(llama, query=query, key=key, value=value)

    def mlp(self) -> MLPSpec:
        gate, up = stacked(f"{LAYER}.mlp.gate_up_proj", *[self.intermediate_size] * 2)
        return replace(super().mlp(), gate=gate, up=up)
