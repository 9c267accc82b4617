"""Which module runs which kind of block."""

from collections.abc import Callable
from typing import Any

from lockstep.engine.families.blocks.attention import (
    AllHeadNormAttentionSpec,
    AttentionSpec,
    EagleAttentionSpec,
    FilteredAttentionSpec,
    LatentAttentionSpec,
)
from lockstep.engine.families.blocks.block import BlockSpec
from lockstep.engine.families.blocks.feed_forward import (
    MLPSpec,
    MoESpec,
    PerLayerInputSpec,
)
from lockstep.engine.families.blocks.linear_attention import LinearAttentionSpec
from lockstep.engine.loading.loader import WeightLoader
from lockstep.engine.model.layers.all_head_norm import AllHeadNormAttention
from lockstep.engine.model.layers.attention import Attention
from lockstep.engine.model.layers.block import Block
from lockstep.engine.model.layers.eagle_attention import EagleAttention
from lockstep.engine.model.layers.filtered_attention import FilteredAttention
from lockstep.engine.model.layers.latent_attention import LatentAttention
from lockstep.engine.model.layers.linear_attention import LinearAttention
from lockstep.engine.model.layers.mlp import MLP
from lockstep.engine.model.layers.moe import MoE
from lockstep.engine.model.layers.per_layer_input import PerLayerInput

BLOCKS: dict[type[BlockSpec], Callable[[Any, WeightLoader], Block]] = {
    AllHeadNormAttentionSpec: AllHeadNormAttention,
    AttentionSpec: Attention,
    EagleAttentionSpec: EagleAttention,
    FilteredAttentionSpec: FilteredAttention,
    LatentAttentionSpec: LatentAttention,
    LinearAttentionSpec: LinearAttention,
    MLPSpec: MLP,
    MoESpec: MoE,
    PerLayerInputSpec: PerLayerInput,
}
