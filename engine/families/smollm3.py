"""SmolLM3, which leaves rope out of some layers."""

from dataclasses import replace

from pydantic import (
    PositiveFloat,
    PositiveInt,
)

from lockstep.engine.families.blocks.attention import AttentionSpec
from lockstep.engine.families.keys import for_layer
from lockstep.engine.families.llama import WindowKeys


class SmolLM3(WindowKeys):
    num_key_value_heads: PositiveInt | None = 4
    rope_theta: PositiveFloat = 2e6
    tie_word_embeddings: bool = True
    use_sliding_window: bool = False
    sliding_window: PositiveInt | None = None
    no_rope_layers: list[bool] | None = None  # despite the name, true where there is rope
    no_rope_layer_interval: PositiveInt = 4

    def has_rope(self, layer: int) -> bool:
        if self.no_rope_layers is None:
            return (layer + 1) % self.no_rope_layer_interval != 0
        layers = self.num_hidden_layers
        return for_layer(self.no_rope_layers[:layers], layer, layers, "no_rope_layers")

    def slides_by_default(self, layer: int) -> bool:
        return self.use_sliding_window and not self.has_rope(layer)

    def attention(self, layer: int) -> AttentionSpec:
        return replace(super().attention(layer), rope=self.rope if self.has_rope(layer) else None)
