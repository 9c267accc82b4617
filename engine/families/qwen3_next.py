"""Qwen3-Next and Qwen3.5, in most of whose layers the gated delta rule replaces attention."""

from dataclasses import replace
from typing import Literal

from pydantic import (
    Field,
    NonNegativeInt,
    PositiveInt,
)

from lockstep.engine.families.blocks.attention import AttentionSpec
from lockstep.engine.families.blocks.block import BlockSpec, NormSpec
from lockstep.engine.families.blocks.linear_attention import LinearAttentionSpec
from lockstep.engine.families.keys import (
    HybridLayerType,
    for_layer,
)
from lockstep.engine.families.llama import LAYER, gated_mlp
from lockstep.engine.families.mtp import mtp_head
from lockstep.engine.families.qwen import Qwen3Moe
from lockstep.engine.families.rope import Share
from lockstep.engine.families.spec import LayerSpec, MTPSpec
from lockstep.engine.families.stored import Stored, TensorLayout, grouped, stacked


class Qwen3Next(Qwen3Moe):
    honours_partial_rope = True

    head_dim: PositiveInt | None = 256
    num_key_value_heads: PositiveInt | None = 2
    partial_rotary_factor: Share | None = 0.25
    layer_types: list[HybridLayerType] | None = None  # type: ignore[assignment]
    full_attention_interval: PositiveInt = 4
    linear_conv_kernel_dim: PositiveInt = 4
    linear_key_head_dim: PositiveInt = 128
    linear_value_head_dim: PositiveInt = 128
    linear_num_key_heads: PositiveInt = 16
    linear_num_value_heads: PositiveInt = 32
    num_experts: NonNegativeInt = 512
    num_experts_per_tok: PositiveInt = 10
    moe_intermediate_size: PositiveInt = 512
    shared_expert_intermediate_size: PositiveInt = 512
    norm_topk_prob: bool = True
    mtp_num_hidden_layers: NonNegativeInt = 1
    use_sliding_window: Literal[False] = False
    attn_output_gate: Literal[True] = True
    output_gate_type: Literal["swish", "silu"] = "swish"

    def layout(self) -> TensorLayout:
        return super().layout().then((r"^(model\.)?mtp\.", None))

    def norm(self, name: str) -> NormSpec:
        return replace(super().norm(name), gain_offset=1.0)

    def mixer(self, layer: int) -> BlockSpec:
        attends = (layer + 1) % self.full_attention_interval == 0
        if self.layer_types:
            attends = for_layer(self.layer_types, layer, self.num_hidden_layers) == "full_attention"
        if attends:
            return super().mixer(layer)
        module = f"{LAYER}.linear_attn"
        query, key, value, gate, write_rate, step = self.projections(module)
        return LinearAttentionSpec(
            norm=self.norm(f"{LAYER}.input_layernorm"),
            module=module,
            qkv=(query, key, value),
            gate=gate,
            step=step,
            write_rate=write_rate,
            key_heads=self.linear_num_key_heads,
            value_heads=self.linear_num_value_heads,
            key_size=self.linear_key_head_dim,
            value_size=self.linear_value_head_dim,
            conv_taps=self.linear_conv_kernel_dim,
            inner_epsilon=self.rms_norm_eps,
        )

    def projections(self, module: str) -> list[Stored]:
        """q, k, v, z, b and a."""
        groups, key = self.linear_num_key_heads, self.linear_key_head_dim
        members = self.linear_num_value_heads // groups
        value = members * self.linear_value_head_dim
        return [
            *grouped(f"{module}.in_proj_qkvz", groups, key, key, value, value),
            *grouped(f"{module}.in_proj_ba", groups, members, members),
        ]

    def attention(self, layer: int) -> AttentionSpec:
        qwen3 = super().attention(layer)
        query, gate = grouped(qwen3.query.name, qwen3.query_heads, *[qwen3.head_size] * 2)
        return replace(qwen3, query=query, gate=gate)

    def experts(self) -> tuple[BlockSpec, ...]:
        shared = gated_mlp(f"{LAYER}.mlp.shared_expert", self.shared_expert_intermediate_size)
        gate = Stored(f"{LAYER}.mlp.shared_expert_gate")
        return *super().experts(), replace(shared, is_parallel=True, output_gate=gate)

    def mtp_spec(self) -> MTPSpec | None:
        if not self.mtp_num_hidden_layers:
            return None
        names = {
            "fc": "eh_proj",
            "norm": "final_layernorm",
            "pre_fc_norm_embedding": "enorm",
            "pre_fc_norm_hidden": "hnorm",
            "layers.0": "layers.0",
        }
        renames = [(rf"^(model\.)?mtp\.{old}\.", f"head.{new}.") for old, new in names.items()]
        layer = LayerSpec((super().mixer(0), *self.feed_forward(self.num_hidden_layers - 1)))
        return mtp_head(self, (layer,), super().layout().then(*renames))


class Qwen35Moe(Qwen3Next):
    intermediate_size: PositiveInt = 1  # it has no dense layer
    num_experts: PositiveInt = 256
    num_experts_per_tok: PositiveInt = 8
    norm_topk_prob: Literal[True] = True
    decoder_sparse_step: Literal[1] = 1
    mlp_only_layers: list[int] | None = Field(None, max_length=0)

    def projections(self, module: str) -> list[Stored]:
        keys = self.linear_num_key_heads * self.linear_key_head_dim
        values = self.linear_num_value_heads * self.linear_value_head_dim
        qkv = stacked(f"{module}.in_proj_qkv", keys, keys, values)
        return [*qkv, *(Stored(f"{module}.in_proj_{letter}") for letter in "zba")]


class Qwen35(Qwen35Moe):
    intermediate_size: PositiveInt = 12_288
    num_key_value_heads: PositiveInt | None = 4
    num_experts: Literal[0] = 0
