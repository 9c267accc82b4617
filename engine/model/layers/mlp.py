"""The dense feed-forward block. Each rank has some of its columns."""

from torch import Tensor

from lockstep.engine.families.blocks import MLPSpec
from lockstep.engine.loading.loader import Part, WeightLoader
from lockstep.engine.model.activations import Buffer
from lockstep.engine.model.layers.block import Block, Branch, ForwardPass
from lockstep.kernels.operands import Matrix


class MLP(Block):
    def __init__(self, spec: MLPSpec, loader: WeightLoader) -> None:
        self.spec = spec
        self.up = loader.kernels.compact(load_up(spec, loader))
        self.down = loader.kernels.compact(load_down(spec, loader))
        self.expanded = Buffer("expanded", loader.shard.columns(spec.size))

    def forward(self, step: ForwardPass, cache: list[Tensor]) -> Branch:
        expanded = step.x.sharded(self.expanded)
        expand = step.kernels.gated_linear if self.spec.gate else step.kernels.linear
        expand(step.normed, self.up, expanded.mine, self.spec.activation)
        return Branch(expanded, self.down)


def load_up(spec: MLPSpec, loader: WeightLoader) -> Matrix:
    """With the gate, if there is one."""
    up = Part(spec.up, spec.size, loader.shard.columns(spec.size).mine)
    return loader.gated(up._replace(stored=spec.gate), up) if spec.gate else loader.fused([up])


def load_down(spec: MLPSpec, loader: WeightLoader) -> Matrix:
    return loader.into_residual(spec.down, loader.shard.columns(spec.size))
