"""Attention over the paged cache. Each rank has some of the query heads."""

from dataclasses import replace

import torch
from torch import Tensor

from lockstep.engine.distributed.shard import Shard
from lockstep.engine.families.blocks.attention import AttentionSpec
from lockstep.engine.loading.loader import Part, WeightLoader
from lockstep.engine.model.activations import Buffer
from lockstep.engine.model.layers.block import Block, Branch, ForwardPass, Projection
from lockstep.kernels.operands import Norm


class Attention(Block):
    head_norm: Norm | None = None

    def __init__(self, spec: AttentionSpec, loader: WeightLoader) -> None:
        shard, size, rope = loader.shard, spec.head_size, spec.rope
        queries, mine = spec.query_columns(shard), shard.heads(spec.query_heads, 1).mine
        self.heads = spec.heads(shard)
        has_keys = spec.cache_of_layer is None
        self.own_heads = self.heads if has_keys else replace(self.heads, key_values=0)
        self._load_qkv(spec, loader.for_qkv())
        self.output_weights = loader.kernels.compact(
            loader.into_residual(spec.output, queries, spec.has_output_bias)
        )
        self.rotations = loader.rotations(rope, size, spec.rotated_channels) if rope else None
        self.query_scales = loader.query_scales(rope) if rope else None
        slopes = alibi_slopes(spec.query_heads)[mine]
        self.slopes = torch.tensor(slopes, device=loader.kernels.device) if spec.has_alibi else None
        self.sinks = loader.vector(spec.sinks, spec.query_heads, mine) if spec.sinks else None
        self.qkv = Buffer("qkv", self.own_heads.qkv_width)
        self.attended = Buffer("attended", queries)
        self.carried = (self.qkv,)
        self.gate_weights = self.gate = None
        if spec.gate:
            gate = Part(spec.gate, queries.total, queries.mine)
            fused = loader.for_qkv().fused([gate], spec.has_qkv_bias)
            self.gate_weights = loader.kernels.compact(fused)
            self.gate = Buffer("attention_gate", queries.width)

    def write_cache(self, step: ForwardPass, cache: list[Tensor]) -> None:
        batch, qkv, heads = step.batch_for(self.heads), step.x[self.qkv], self.own_heads
        self._project_qkv(step, cache)
        rotations = self.rotations
        if rotations is not None and step.inputs.rope_places is not None:
            rotations = rotations.gather(0, step.inputs.rope_places)  # a row for each token
        step.kernels.rope_and_cache(
            qkv, rotations, heads, batch, cache[0], self.head_norm, self.query_scales
        )

    def forward(self, step: ForwardPass, cache: list[Tensor]) -> Branch:
        kernels, x, batch = step.kernels, step.x, step.batch_for(self.heads)
        out = x.sharded(self.attended)
        kernels.attend(x[self.qkv], self.heads, batch, cache[0], out.mine, self.slopes, self.sinks)
        if self.gate and self.gate_weights:
            kernels.linear(step.normed, self.gate_weights, x[self.gate])
            kernels.apply_gate(out.mine, x[self.gate], "sigmoid")
        return Projection(out, self.output_weights)

    def _load_qkv(self, spec: AttentionSpec, loader: WeightLoader) -> None:
        fused = loader.fused(qkv_parts(spec, loader.shard), spec.has_qkv_bias)
        self.qkv_weights = loader.kernels.compact(fused)
        if norms := [loader.norm(each, spec.head_size) for each in spec.head_norms]:
            self.head_norm = Norm(torch.cat([each.gain for each in norms]), norms[0].epsilon)

    def _project_qkv(self, step: ForwardPass, cache: list[Tensor]) -> None:
        step.kernels.linear(step.normed, self.qkv_weights, step.x[self.qkv])


def qkv_parts(spec: AttentionSpec, shard: Shard) -> list[Part]:
    queries, keys = spec.query_columns(shard), spec.key_value_columns(shard)
    key_width = spec.key_value_heads * spec.head_size
    own = [spec.key, spec.value] if spec.cache_of_layer is None else []
    return [
        Part(spec.query, queries.total, queries.mine),
        *(Part(it, key_width, keys) for it in own),
    ]


def alibi_slopes(heads: int) -> list[float]:
    """What each head's score loses for each position back.

    Heads past the largest power of two take the slopes between those of the first heads.
    """
    power = 1 << heads.bit_length() - 1
    between = [2 ** (-4 * (2 * head + 1) / power) for head in range(heads - power)]
    return [2 ** (-8 * (head + 1) / power) for head in range(power)] + between
