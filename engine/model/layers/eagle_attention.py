"""EAGLE-3's attention, whose input is twice as wide as the stream."""

from torch import Tensor

from lockstep.engine.families.blocks.attention import AttentionSpec, EagleAttentionSpec
from lockstep.engine.loading.loader import WeightLoader
from lockstep.engine.model.activations import Buffer
from lockstep.engine.model.layers.attention import Attention
from lockstep.engine.model.layers.block import ForwardPass, embedding_buffer


class EagleAttention(Attention):
    def __init__(self, spec: EagleAttentionSpec, loader: WeightLoader) -> None:
        super().__init__(spec, loader)
        self.embedding_norm = loader.norm(spec.embedding_norm)
        self.embedded = embedding_buffer(loader.hidden_size)
        self.paired = Buffer("paired", 2 * loader.hidden_size)

    def _load_qkv(self, spec: AttentionSpec, loader: WeightLoader) -> None:
        super()._load_qkv(spec, loader.of_width(2 * loader.hidden_size))

    def _project_qkv(self, step: ForwardPass, cache: list[Tensor]) -> None:
        kernels, x = step.kernels, step.x
        embedding, state = x[self.paired].chunk(2, dim=1)
        kernels.norm(x[self.embedded], self.embedding_norm, embedding)
        kernels.norm(step.normed, None, state)
        kernels.linear(x[self.paired], self.qkv_weights, x[self.qkv])
