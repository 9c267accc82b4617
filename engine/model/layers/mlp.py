"""The dense feed-forward block. Each rank has some of its columns."""

import torch
from torch import Tensor

from lockstep.engine.families.blocks.feed_forward import MLPSpec
from lockstep.engine.loading.loader import Part, WeightLoader
from lockstep.engine.model.activations import Buffer
from lockstep.engine.model.layers.block import Block, Branch, ForwardPass, Projection
from lockstep.kernels.operands import Matrix


class MLP(Block):
    def __init__(self, spec: MLPSpec, loader: WeightLoader) -> None:
        self.spec = spec
        self.up = loader.kernels.compact(load_up(spec, loader))
        self.down = loader.kernels.compact(load_down(spec, loader))
        self.expanded = Buffer("expanded", loader.shard.columns(spec.size))
        self.gate_weights = self.gate = None
        if spec.output_gate:
            self.gate_weights = loader.fused([Part(spec.output_gate, 1)], is_rounded=False)
            self.gate = Buffer("output_gate", 1, torch.float32)

    def forward(self, step: ForwardPass, cache: list[Tensor]) -> Branch:
        kernels, expanded = step.kernels, step.x.sharded(self.expanded)
        expand = kernels.gated_linear if self.spec.gate else kernels.linear
        expand(step.normed, self.up, expanded.mine, self.spec.activation)
        if self.gate and self.gate_weights:  # one factor for a row, so it may come before `down`
            kernels.linear(step.normed, self.gate_weights, step.x[self.gate])
            kernels.apply_gate(expanded.mine, step.x[self.gate], "sigmoid")
        return Projection(expanded, self.down)


def load_up(spec: MLPSpec, loader: WeightLoader) -> Matrix:
    """With the gate, if there is one."""
    up = Part(spec.up, spec.size, loader.shard.columns(spec.size).mine)
    if spec.gate:
        return loader.gated(up._replace(stored=spec.gate), up, spec.has_bias)
    return loader.fused([up], spec.has_bias)


def load_down(spec: MLPSpec, loader: WeightLoader) -> Matrix:
    return loader.into_residual(spec.down, loader.shard.columns(spec.size), spec.has_bias)
