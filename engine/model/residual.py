"""The residual stream: how blocks read it, and how their results are added to it."""

from dataclasses import dataclass

from lockstep.engine.distributed.shard import Shard
from lockstep.engine.families.blocks.block import NormSpec
from lockstep.engine.families.spec import LayerSpec, ModelSpec
from lockstep.engine.loading.loader import WeightLoader
from lockstep.engine.model.activations import Buffer
from lockstep.engine.model.layers.block import Block, Branch, ForwardPass
from lockstep.engine.model.layers.registry import BLOCKS
from lockstep.kernels.operands import Norm


@dataclass(frozen=True)
class Sublayer:
    """A block, with its norms. See `BlockSpec`."""

    layer: int
    block: Block
    norm: Norm | None
    is_parallel: bool
    post_norm: Norm | None
    sum_norm: Norm | None
    output_scale: float  # of the stream, once this block's result is in it

    @classmethod
    def load_layer(cls, layer: LayerSpec, loader: WeightLoader) -> list["Sublayer"]:
        def norm(spec: NormSpec | None) -> Norm | None:
            return loader.norm(spec) if spec else None

        scale = float(loader.vector(layer.output_scale, 1)) if layer.output_scale else 1.0
        assert layer.output_scale is None or layer.blocks[-1].post_norm
        return [
            cls(
                loader.reader.layer,
                BLOCKS[type(spec)](spec, loader),
                norm(spec.norm),
                spec.is_parallel,
                norm(spec.post_norm),
                norm(spec.sum_norm),
                scale if spec is layer.blocks[-1] else 1.0,
            )
            for spec in layer.blocks
        ]


class ResidualStream:
    """The stream's buffers, and the step that joins each group of parallel blocks to the next."""

    def __init__(self, spec: ModelSpec, shard: Shard) -> None:
        columns, self._is_post_norm = shard.columns(spec.hidden_size), spec.is_post_norm
        self.hidden, self.normed = Buffer("hidden", columns), Buffer("normed", spec.hidden_size)
        if any(block.post_norm for block in spec.blocks):
            self.result = Buffer("branch", columns)
        if any(block.sum_norm for block in spec.blocks):
            self.first_result = Buffer("first_branch", spec.hidden_size)

    def add_and_norm(
        self, step: ForwardPass, results: list[tuple[Sublayer, Branch]], norm: Norm | None
    ) -> None:
        """Add the results to the stream, complete it on every rank, and normalise it."""
        kernels, hidden, normed = step.kernels, step.hidden, step.normed
        if not results:
            kernels.norm(hidden.whole, norm, normed)
        elif (last := results[-1][0]).post_norm:
            self._post_norm(step, results)
            kernels.norm(hidden.whole, norm, normed, addend=normed, scale=last.output_scale)
        elif step.shard.splits_inputs:
            for number, (_, branch) in enumerate(results):
                branch.write(step, normed, adds=number > 0)
            step.group.all_reduce(normed)
            kernels.norm(hidden.whole, norm, normed, addend=normed)
        else:
            for _, branch in results:
                branch.write(step, hidden.mine, adds=True)
            step.group.all_gather(hidden)
            kernels.norm(hidden.whole, norm, normed)
        if self._is_post_norm:  # the other ranks' columns are gathered before they are next read
            kernels.norm(normed[:, hidden.split.mine], None, hidden.mine)

    def _post_norm(self, step: ForwardPass, results: list[tuple[Sublayer, Branch]]) -> None:
        """Leave what the stream gains in `normed`. A norm sums whole rows, so each is gathered."""
        result, last = step.x.sharded(self.result), results[-1][0]
        assert len(results) == (2 if last.sum_norm else 1)
        for sublayer, branch in results:
            branch.write(step, result.mine, adds=False)
            step.group.all_gather(result)
            out = step.normed if sublayer is last else step.x[self.first_result]
            step.kernels.norm(result.whole, sublayer.post_norm, out)
        if last.sum_norm:
            step.kernels.norm(step.x[self.first_result], last.sum_norm, step.normed, step.normed)
