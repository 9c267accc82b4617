"""OLMo 2 and Olmo 3, which normalise each block's result, and not its input."""

from dataclasses import replace

from pydantic import PositiveFloat

from lockstep.engine.families.blocks.attention import (
    AllHeadNormAttentionSpec,
    AttentionSpec,
)
from lockstep.engine.families.blocks.feed_forward import MLPSpec
from lockstep.engine.families.keys import LayerRopeKeys
from lockstep.engine.families.llama import LAYER, Llama, WindowKeys


class Olmo2(Llama):
    rms_norm_eps: PositiveFloat = 1e-5

    def attention(self, layer: int) -> AttentionSpec:
        post_norm = self.norm(f"{LAYER}.post_attention_layernorm")
        llama = replace(super().attention(layer), norm=None, post_norm=post_norm)
        return AllHeadNormAttentionSpec(**vars(replace(llama, head_norms=self.qk_norms())))

    def mlp(self) -> MLPSpec:
        post_norm = self.norm(f"{LAYER}.post_feedforward_layernorm")
        return replace(super().mlp(), norm=None, post_norm=post_norm)


class Olmo3(Olmo2, WindowKeys, LayerRopeKeys):
    rope_theta: PositiveFloat = 5e5

    def slides_by_default(self, layer: int) -> bool:
        return (layer + 1) % 4 != 0

    def attention(self, layer: int) -> AttentionSpec:
        rope = self.sliding_rope(self.rope.rope_theta) if self.slides(layer) else self.rope
        return replace(super().attention(layer), rope=rope)
