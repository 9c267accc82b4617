"""Mamba-2's block, as Granite 4 and Nemotron-H store it."""

from lockstep.engine.families.blocks.block import NormSpec
from lockstep.engine.families.blocks.linear_attention import LinearAttentionSpec
from lockstep.engine.families.stored import stacked


def mamba2(
    module: str,
    norm: NormSpec,
    *,
    heads: int,
    head_size: int,
    groups: int,
    state_size: int,
    conv_taps: int,
    epsilon: float,
    has_conv_bias: bool,
    has_bias: bool,
) -> LinearAttentionSpec:
    values, keys = heads * head_size, groups * state_size
    gate, value, key, query, step = stacked(f"{module}.in_proj", values, values, keys, keys, heads)
    return LinearAttentionSpec(
        norm=norm,
        module=module,
        qkv=(query, key, value),
        gate=gate,
        step=step,
        write_rate=None,
        key_heads=groups,
        value_heads=heads,
        key_size=state_size,
        value_size=head_size,
        conv_taps=conv_taps,
        inner_epsilon=epsilon,
        has_conv_bias=has_conv_bias,
        has_bias=has_bias,
    )
