"""Causal attention over the paged cache. Each rank has some of the query heads."""

import torch
from torch import Tensor

from lockstep.engine.distributed.shard import Shard
from lockstep.engine.families.blocks import AttentionSpec
from lockstep.engine.loading.loader import Part, WeightLoader
from lockstep.engine.model.activations import Buffer
from lockstep.engine.model.layers.block import Block, Branch, ForwardPass
from lockstep.kernels.operands import Norm


class Attention(Block):
    def __init__(self, spec: AttentionSpec, loader: WeightLoader) -> None:
        shard, size = loader.shard, spec.head_size
        queries = spec.query_columns(shard)
        self.heads = spec.heads(shard)
        self._load_qkv(spec, loader)
        self.output_weights = loader.kernels.compact(
            loader.into_residual(spec.output, queries, spec.has_output_bias)
        )
        norms = [loader.norm(each, size) for each in spec.head_norms or ()]
        self.head_norm = (
            Norm(torch.cat([each.gain for each in norms]), norms[0].epsilon) if norms else None
        )
        self.rotations = loader.rotations(spec.rope, size, int(size * spec.rotated_share))
        slopes = alibi_slopes(spec.query_heads)[queries.mine.start // size :][: self.heads.queries]
        self.slopes = torch.tensor(slopes, device=loader.kernels.device) if spec.has_alibi else None
        self.qkv = Buffer("qkv", self.heads.qkv_width)
        self.attended = Buffer("attended", queries)
        self.carried = (self.qkv,)

    def write_cache(self, step: ForwardPass, cache: list[Tensor]) -> None:
        batch = step.batch_for(self.heads)
        self._project_qkv(step, cache)
        step.kernels.rope_and_cache(
            step.x[self.qkv], self.rotations, self.heads, batch, cache[0], self.head_norm
        )

    def forward(self, step: ForwardPass, cache: list[Tensor]) -> Branch:
        batch, out = step.batch_for(self.heads), step.x.sharded(self.attended)
        step.kernels.attend(step.x[self.qkv], self.heads, batch, cache[0], out.mine, self.slopes)
        return Branch(out, self.output_weights)

    def _load_qkv(self, spec: AttentionSpec, loader: WeightLoader) -> None:
        fused = loader.fused(qkv_parts(spec, loader.shard), spec.has_qkv_bias)
        self.qkv_weights = loader.kernels.compact(fused)

    def _project_qkv(self, step: ForwardPass, cache: list[Tensor]) -> None:
        step.kernels.linear(step.normed, self.qkv_weights, step.x[self.qkv])


def qkv_parts(spec: AttentionSpec, shard: Shard) -> list[Part]:
    queries, keys = spec.query_columns(shard), spec.key_value_columns(shard)
    key_width = spec.key_value_heads * spec.head_size
    return [
        Part(spec.query, queries.total, queries.mine),
        Part(spec.key, key_width, keys),
        Part(spec.value, key_width, keys),
    ]


def alibi_slopes(heads: int) -> list[float]:
    """What each head's score loses for each position back.

    Heads past the largest power of two take the slopes between those of the first heads.
    """
    power = 1 << heads.bit_length() - 1
    between = [2 ** (-4 * (2 * head + 1) / power) for head in range(heads - power)]
    return [2 ** (-8 * (head + 1) / power) for head in range(power)] + between
