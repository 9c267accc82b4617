"""Gemma 4's branch that gates an embedding of the layer's own. Its table is divided by tokens."""

from dataclasses import replace

from torch import Tensor

from lockstep.engine.families.blocks.feed_forward import PerLayerInputSpec
from lockstep.engine.loading.loader import Part, WeightLoader
from lockstep.engine.model.activations import Buffer
from lockstep.engine.model.layers.block import (
    Block,
    Branch,
    ForwardPass,
    Projection,
    embedding_buffer,
)

_HALF_ROOT = 0.5**0.5  # of each of the input's two terms


class PerLayerInput(Block):
    def __init__(self, spec: PerLayerInputSpec, loader: WeightLoader) -> None:
        kernels, reader, size = loader.kernels, loader.reader, spec.size
        width, mine = spec.layers * size, slice(spec.layer * size, (spec.layer + 1) * size)
        self.tokens = loader.shard.columns(spec.table_tokens)
        table = reader.matrix(spec.table, (spec.table_tokens, width), self.tokens.mine, mine)
        self.table = kernels.compact(kernels.pack([table]))
        self.table_scale = loader.in_working_type(size**0.5) * _HALF_ROOT
        self.projection = kernels.compact(loader.fused([Part(spec.projection, width, mine)]))
        # The projection should first be divided by the root of the hidden size.
        epsilon = spec.projection_norm.epsilon * loader.hidden_size
        norm = replace(spec.projection_norm, epsilon=epsilon, gain_scale=_HALF_ROOT)
        self.projection_norm = loader.norm(norm, size)
        self.gate_weights = kernels.compact(loader.fused([Part(spec.gate, size)]))
        self.down = kernels.compact(loader.into_residual(spec.down, loader.shard.columns(size)))
        self.embedded = embedding_buffer(loader.hidden_size)
        self.looked_up, self.inputs = Buffer("layer_embedding", size), Buffer("layer_inputs", size)

    def forward(self, step: ForwardPass, cache: list[Tensor]) -> Branch:
        kernels, x = step.kernels, step.x
        looked_up, inputs = x[self.looked_up], x[self.inputs]
        kernels.embed(step.tokens, self.table, self.tokens.mine.start, looked_up, self.table_scale)
        step.group.all_reduce(looked_up)
        kernels.linear(x[self.embedded], self.projection, inputs)
        kernels.norm(inputs, self.projection_norm, inputs)
        kernels.norm(looked_up, None, inputs, addend=inputs)
        kernels.linear(step.normed, self.gate_weights, gate := looked_up)
        kernels.apply_gate(inputs, gate, "gelu_tanh")
        return Projection(x.sharded(self.inputs), self.down)
