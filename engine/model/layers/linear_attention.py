"""Mamba-2 and the gated delta rule. Each rank has some value heads, and the keys that they read."""

from dataclasses import replace

import torch
from torch import Tensor
from torch.nn.functional import pad

from lockstep.engine.families.blocks.block import NormSpec
from lockstep.engine.families.blocks.linear_attention import LinearAttentionSpec
from lockstep.engine.families.stored import Stored, stacked
from lockstep.engine.loading.loader import Part, WeightLoader
from lockstep.engine.model.activations import Buffer
from lockstep.engine.model.layers.block import Block, Branch, ForwardPass, Projection
from lockstep.kernels.layout import CONV_TAPS
from lockstep.kernels.operands import Norm, Recurrence


class LinearAttention(Block):
    def __init__(self, spec: LinearAttentionSpec, loader: WeightLoader) -> None:
        shard, compact, heads = loader.shard, loader.kernels.compact, spec.heads(loader.shard)
        values, mine = (
            shard.heads(spec.value_heads, spec.value_size),
            shard.heads(spec.value_heads, 1).mine,
        )
        read = shard.key_heads(spec.value_heads, spec.key_heads)
        keys = (
            spec.key_heads * spec.key_size,
            slice(read.start * spec.key_size, read.stop * spec.key_size),
        )
        query, key, value = spec.qkv
        qkv = [Part(query, *keys), Part(key, *keys), Part(value, values.total, values.mine)]
        gate = Part(spec.gate, values.total, values.mine)
        steps = [
            Part(each, spec.value_heads, mine) for each in (spec.step, spec.write_rate) if each
        ]
        self.input_weights = compact(loader.fused([*qkv, gate], spec.has_bias))
        self.step_weights = loader.fused(steps, spec.has_bias, is_rounded=False)
        self.taps, self.conv_bias = _load_convolution(spec, loader, qkv)
        self.recurrence = _load_recurrence(spec, loader, mine)
        self.norm = _load_norm(spec, loader)
        output = Stored(f"{spec.module}.out_proj")
        self.output_weights = compact(loader.into_residual(output, values, spec.has_bias))
        self.inputs = Buffer("recurrent_inputs", heads.qkv_width + values.width)
        self.steps = Buffer("recurrent_steps", len(steps) * heads.values, torch.float32)
        self.convolved = Buffer("convolved", heads.qkv_width)
        self.recalled = Buffer("recalled", values)
        self.all_heads = Buffer("all_heads", values.total) if spec.is_mamba else None
        self.carried = self.inputs, self.recalled

    def write_cache(self, step: ForwardPass, cache: list[Tensor]) -> None:
        kernels, batch, x, (conv_state, state) = step.kernels, step.batch, step.x, cache
        convolved, out = x[self.convolved], x.sharded(self.recalled).mine
        kernels.linear(step.normed, self.input_weights, x[self.inputs])
        kernels.linear(step.normed, self.step_weights, x[self.steps])
        qkv = x[self.inputs][:, : convolved.shape[1]]
        kernels.causal_conv(qkv, self.taps, self.conv_bias, batch, conv_state, convolved)
        kernels.linear_attention(convolved, x[self.steps], self.recurrence, batch, state, out)

    def forward(self, step: ForwardPass, cache: list[Tensor]) -> Branch:
        kernels, x, out = step.kernels, step.x, step.x.sharded(self.recalled)
        gate = x[self.inputs][:, self.recurrence.heads.qkv_width :]
        if not self.all_heads:
            kernels.norm(out.mine, self.norm, out.mine)
            kernels.apply_gate(out.mine, gate, "silu")
            return Projection(out, self.output_weights)
        kernels.apply_gate(out.mine, gate, "silu")
        step.group.all_gather(out)  # since a group of Mamba's norm spans heads
        kernels.norm(out.whole, self.norm, x[self.all_heads])
        return Projection(x.sharded(self.all_heads), self.output_weights)


def _load_convolution(
    spec: LinearAttentionSpec, loader: WeightLoader, qkv: list[Part]
) -> tuple[Tensor, Tensor]:
    """Its taps and its bias. A shorter convolution gets taps of zero."""
    order = qkv[::-1] if spec.is_mamba else qkv
    channels = stacked(f"{spec.module}.conv1d", *(part.outputs for part in order))
    parts = [part._replace(stored=it) for part, it in zip(order, channels, strict=True)]
    parts = parts[::-1] if spec.is_mamba else parts
    shape = 1, spec.conv_taps
    read = [loader.reader.tensor(it, "weight", (count, *shape), mine) for it, count, mine in parts]
    taps = pad(torch.cat(read)[:, 0].float(), (CONV_TAPS - spec.conv_taps, 0)).T.contiguous()
    taps = taps.to(loader.kernels.device)
    if not spec.has_conv_bias:
        return taps, torch.zeros_like(taps[0])
    return taps, torch.cat([loader.bias(*part) for part in parts])


def _load_recurrence(spec: LinearAttentionSpec, loader: WeightLoader, mine: slice) -> Recurrence:
    def whole(name: str) -> Tensor:
        return loader.vector(Stored(spec.module, kind=name), spec.value_heads)

    return Recurrence(
        spec.heads(loader.shard),
        decay_rate=whole("A_log").exp()[mine].clone(),  # whole, so that every rank gets one result
        step_bias=whole("dt_bias")[mine].clone(),
        skip=whole("D")[mine].clone() if spec.is_mamba else None,
    )


def _load_norm(spec: LinearAttentionSpec, loader: WeightLoader) -> Norm:
    stored = NormSpec(Stored(f"{spec.module}.norm"), spec.inner_epsilon)
    if spec.is_mamba:
        return replace(
            loader.norm(stored, spec.value_heads * spec.value_size), groups=spec.key_heads
        )
    norm, heads = loader.norm(stored, spec.value_size), spec.heads(loader.shard).values
    return replace(norm, gain=norm.gain.repeat(heads), groups=max(heads, 1))
