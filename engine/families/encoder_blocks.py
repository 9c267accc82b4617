"""The blocks that text encoders and vision towers share: biased, ungated and bidirectional."""

from lockstep.engine.families.blocks.attention import AttentionSpec
from lockstep.engine.families.blocks.block import NormSpec
from lockstep.engine.families.blocks.feed_forward import MLPSpec
from lockstep.engine.families.keys import GELUS, Gelu
from lockstep.engine.families.stored import Stored


def layer_norm(name: str, epsilon: float) -> NormSpec:
    return NormSpec(Stored(name), epsilon, has_bias=True)


def encoder_attention(
    norm: NormSpec, qkv: list[Stored], output: str, heads: int, width: int
) -> AttentionSpec:
    query, key, value = qkv
    return AttentionSpec(
        norm=norm,
        query=query,
        key=key,
        value=value,
        output=Stored(output),
        query_heads=heads,
        key_value_heads=heads,
        head_size=width // heads,
        rope=None,
        has_qkv_bias=True,
        has_output_bias=True,
        is_bidirectional=True,
    )


def encoder_mlp(norm: NormSpec, up: str, down: str, size: int, activation: Gelu) -> MLPSpec:
    return MLPSpec(
        norm=norm,
        gate=None,
        up=Stored(up),
        down=Stored(down),
        size=size,
        activation=GELUS[activation],
        has_bias=True,
    )
