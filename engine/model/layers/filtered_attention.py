"""Yuan's attention. Two causal convolutions filter the input of its queries and keys."""

from dataclasses import replace

import torch
from torch import Tensor

from lockstep.engine.families.blocks.attention import (
    AttentionSpec,
    FilteredAttentionSpec,
)
from lockstep.engine.families.blocks.block import NormSpec
from lockstep.engine.families.stored import Stored
from lockstep.engine.loading.loader import WeightLoader
from lockstep.engine.model.activations import Buffer
from lockstep.engine.model.layers.attention import Attention, qkv_parts
from lockstep.engine.model.layers.block import ForwardPass
from lockstep.kernels.operands import Matrix

_FILTER_EPSILON = 1e-6


class FilteredAttention(Attention):
    """The filter mixes all channels, so every rank computes all of it."""

    def __init__(self, spec: FilteredAttentionSpec, loader: WeightLoader) -> None:
        super().__init__(spec, loader)
        whole, half = spec.filter_width, spec.filter_width // 2
        self.first = _load_convolution(loader, Stored(f"{spec.filter}.conv1"), half, whole)
        self.second = _load_convolution(loader, Stored(f"{spec.filter}.conv2"), whole, half)
        norm = NormSpec(Stored(f"{spec.filter}.output_layernorm"), _FILTER_EPSILON)
        self.filter_norm = loader.norm(norm)
        self.paired_inputs = Buffer("paired_inputs", 2 * whole)
        self.halves = Buffer("halves", half)
        self.paired_halves = Buffer("paired_halves", 2 * half)
        self.filtered = Buffer("filtered", whole)

    def _load_qkv(self, spec: AttentionSpec, loader: WeightLoader) -> None:
        query, key, value = qkv_parts(spec, loader.shard)
        self.qk_weights = loader.kernels.compact(loader.fused([query, key], spec.has_qkv_bias))
        self.value_weights = loader.kernels.compact(loader.fused([value]))

    def _project_qkv(self, step: ForwardPass, cache: list[Tensor]) -> None:
        kernels, batch, x, (_, state) = step.kernels, step.batch, step.x, cache
        edge, qk_width = x[self.paired_inputs].shape[1], self.qk_weights.outputs
        kernels.pair_with_previous(step.normed, batch, state[:, :edge], x[self.paired_inputs])
        kernels.linear(x[self.paired_inputs], self.first, x[self.halves])
        kernels.pair_with_previous(x[self.halves], batch, state[:, edge:], x[self.paired_halves])
        kernels.linear(x[self.paired_halves], self.second, x[self.filtered])
        kernels.norm(x[self.filtered], self.filter_norm, x[self.filtered], addend=step.normed)
        kernels.linear(x[self.filtered], self.qk_weights, x[self.qkv][:, :qk_width])
        kernels.linear(step.normed, self.value_weights, x[self.qkv][:, qk_width:])


def _load_convolution(loader: WeightLoader, stored: Stored, outputs: int, inputs: int) -> Matrix:
    """Its two taps, as one matrix over a row's predecessor and the row."""
    reader = loader.reader
    taps = reader.tensor(stored, "weight", (outputs, inputs, 2, 1), dtype=reader.dtype)
    packed = loader.kernels.pack([torch.cat(taps[..., 0].unbind(2), dim=1)])
    return replace(packed, bias=loader.bias(stored, outputs))
