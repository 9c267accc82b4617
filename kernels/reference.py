"""The operations in plain PyTorch: slow, short, and what the other paths are tested against.

PyTorch picks summation orders by shape, so this path is accurate but not batch-invariant.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from operator import itemgetter

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import gelu, layer_norm, rms_norm, silu

from lockstep.kernels.interface import (
    NO_TOKEN,
    Batch,
    Kernels,
    Matrix,
    Norm,
    Routing,
    SamplingTable,
)
from lockstep.kernels.layout import BLOCK_TOKENS, SCALE_BYTES, Activation, Heads
from lockstep.kernels.quantised import Quantised

_ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    "none": lambda x: x,
    "silu": silu,
    "gelu": gelu,
    "gelu_tanh": lambda x: gelu(x, approximate="tanh"),
}


class ReferenceKernels(Kernels):
    description = "PyTorch reference (not batch-invariant)"

    def _arrange(self, parts: Sequence[Tensor], gated: bool) -> Tensor:
        return torch.cat(list(parts))

    def _block_shape(self, heads: Heads) -> tuple[int, ...]:
        return (BLOCK_TOKENS, 2, heads.key_values, heads.size)

    def embed(
        self, tokens: Tensor, table: Matrix, first_token: int, out: Tensor, scale: float = 1.0
    ) -> None:
        rows = tokens.long() - first_token
        held = (rows >= 0) & (rows < table.outputs)
        out.zero_()
        out[held] = (_widened(table, rows[held]) * scale).to(out.dtype)

    def norm(self, x: Tensor, weights: Norm, out: Tensor, addend: Tensor | None = None) -> None:
        out.copy_(_normed(x if addend is None else x.add_(addend), weights))

    def linear(
        self, x: Tensor, weights: Matrix, out: Tensor, activation: Activation = "none"
    ) -> None:
        out.copy_(_ACTIVATIONS[activation](_matmul(x, weights)))

    def add_linear(self, x: Tensor, weights: Matrix, out: Tensor) -> None:
        out.add_(_matmul(x, weights))

    def gated_linear(
        self, x: Tensor, weights: Matrix, out: Tensor, activation: Activation = "silu"
    ) -> None:
        gate, up = _matmul(x, weights).tensor_split(2, dim=-1)
        out.copy_(_ACTIVATIONS[activation](gate) * up)

    def route(self, scores: Tensor, routing: Routing) -> None:
        best = scores.sort(dim=1, descending=True, stable=True).indices
        chosen = best[:, : routing.experts.shape[1]].sort(dim=1).values
        routing.experts.copy_(chosen)
        routing.weights.copy_(scores.gather(1, chosen).softmax(1))

    def expert_linear(
        self, x: Tensor, weights: Matrix, routing: Routing, out: Tensor, gate: Activation | None
    ) -> None:
        for row, expert in enumerate(routing.experts.flatten().tolist()):
            matrix = weights.map(itemgetter(expert))
            if gate:
                self.gated_linear(
                    x[row // routing.experts.shape[1], None], matrix, out[row, None], gate
                )
            else:
                self.linear(x[row, None], matrix, out[row, None])

    def add_experts(self, results: Tensor, routing: Routing, out: Tensor) -> None:
        choices = results.unflatten(0, routing.weights.shape)
        out.add_((choices * routing.weights[:, :, None]).sum(1))

    def pair_with_previous(self, x: Tensor, batch: Batch, state: Tensor, out: Tensor) -> None:
        for token, (slot, position) in enumerate(
            zip(batch.slots, batch.positions.tolist(), strict=True)
        ):
            previous = (
                _entry(state, batch.block_tables[slot], position - 1)
                if position
                else torch.zeros_like(x[token])
            )
            out[token] = torch.cat([previous, x[token]])
            _entry(state, batch.block_tables[slot], position).copy_(x[token])

    def rope_and_cache(
        self,
        qkv: Tensor,
        rotations: Tensor,
        heads: Heads,
        batch: Batch,
        cache: Tensor,
        norm: Norm | None = None,
    ) -> None:
        queries, keys, values = _split_heads(qkv, heads)
        cos, sin = rotations[batch.positions, None].chunk(2, dim=-1)
        for kind, rotated in enumerate((queries, keys)):
            exact = (
                _normed(rotated, Norm(norm.gain.chunk(2)[kind], norm.epsilon))
                if norm
                else rotated.float()
            )
            first, second = exact.chunk(2, dim=-1)
            rotated.copy_(torch.cat([first * cos - second * sin, second * cos + first * sin], -1))
        blocks = batch.block_tables[batch.slots, batch.positions // BLOCK_TOKENS]
        entries = torch.stack([keys, values], dim=1)
        cache[blocks, batch.positions % BLOCK_TOKENS] = _cached(entries, cache.dtype)

    def attend(
        self,
        qkv: Tensor,
        heads: Heads,
        batch: Batch,
        cache: Tensor,
        out: Tensor,
        slopes: Tensor | None = None,
    ) -> None:
        queries = _split_heads(qkv, heads)[0].float()
        kv_heads = (torch.arange(heads.queries) + heads.group_offset) // heads.group_size
        for slot in batch.slots.unique():
            tokens = batch.slots == slot
            positions = batch.positions[tokens]
            past = torch.arange(int(positions.max()) + 1, device=positions.device)
            entries = cache[batch.block_tables[slot, past // BLOCK_TOKENS], past % BLOCK_TOKENS]
            keys, values = _uncached(entries)[:, :, kv_heads].unbind(1)
            scores = torch.einsum("qhd,khd->hqk", queries[tokens], keys) * heads.size**-0.5
            ages = positions[:, None] - past
            if slopes is not None:
                scores -= slopes[:, None, None] * ages
            hidden = (ages < 0) | (ages >= (heads.window or len(past)))
            weights = scores.masked_fill(hidden, -torch.inf).softmax(-1)
            out[tokens] = torch.einsum("hqk,khd->qhd", weights, values).flatten(1).to(out.dtype)

    def apply_bitmask(self, logits: Tensor, rows: Tensor, masks: Tensor) -> None:
        tokens = torch.arange(logits.shape[1])
        is_banned = masks[:, tokens // 32] >> tokens % 32 & 1 == 0
        logits[rows] = logits[rows].masked_fill(is_banned, -torch.inf)

    def penalise(
        self, logits: Tensor, slots: Tensor, positions: Tensor, table: SamplingTable
    ) -> None:
        def occurrences(tokens: Tensor) -> Tensor:
            known = tokens[(tokens >= 0) & (tokens < logits.shape[1])]
            return torch.bincount(known, minlength=logits.shape[1])

        for row, slot, position in zip(logits, slots.tolist(), positions.tolist(), strict=True):
            history = table.history[slot, : position + 1]
            repetition = table.repetition_penalty[slot]
            repeated = torch.where(row > 0, row / repetition, row * repetition)
            row.copy_(torch.where(occurrences(history) > 0, repeated, row))
            times = occurrences(history[int(table.prompt_length[slot]) :])
            row -= table.frequency_penalty[slot] * times + table.presence_penalty[slot] * (
                times > 0
            )

    def sample(
        self, logits: Tensor, slots: Tensor, positions: Tensor, table: SamplingTable, out: Tensor
    ) -> None:
        for row, (slot, position) in enumerate(
            zip(slots.tolist(), positions.tolist(), strict=True)
        ):
            out[row] = _draw(logits[row].cpu(), table, slot, position)

    def log_sum_exp(self, logits: Tensor, out: Tensor) -> None:
        out.copy_(logits.logsumexp(-1))


def _matmul(x: Tensor, weights: Matrix) -> Tensor:
    return x.float() @ _widened(weights).T + (0 if weights.bias is None else weights.bias)


def _widened(weights: Matrix, rows: Tensor | slice = slice(None)) -> Tensor:
    if (scaling := weights.scaling) is None:
        return weights.data[rows].float()
    return Quantised(weights.data[rows], replace(scaling, scales=scaling.scales[rows])).widened()


def _cached(entries: Tensor, dtype: torch.dtype) -> Tensor:
    if dtype != torch.int8:
        return entries.to(dtype)
    scales = entries.float().abs().amax(-1, keepdim=True).clamp(1e-30) / 127
    scale_bytes = scales.flatten().view(dtype).view(*scales.shape[:-1], SCALE_BYTES)
    return torch.cat([(entries / scales).round().to(dtype), scale_bytes], -1)


def _uncached(entries: Tensor) -> Tensor:
    if entries.dtype != torch.int8:
        return entries.float()
    codes, scales = entries[..., :-SCALE_BYTES], entries[..., -SCALE_BYTES:].flatten().clone()
    return codes * scales.view(torch.float32).view(*codes.shape[:-1], 1)


def _normed(x: Tensor, norm: Norm) -> Tensor:
    if norm.shift is None:
        return rms_norm(x.float(), x.shape[-1:], norm.gain, norm.epsilon)
    return layer_norm(x.float(), x.shape[-1:], norm.gain, norm.shift, norm.epsilon)


def _entry(state: Tensor, block_table: Tensor, position: int) -> Tensor:
    sixteenth, latest = state[int(block_table[position // BLOCK_TOKENS])].chunk(2)
    return latest if (position + 1) % BLOCK_TOKENS else sixteenth


def _split_heads(qkv: Tensor, heads: Heads) -> Sequence[Tensor]:
    counts = [heads.queries, heads.key_values, heads.key_values]
    return qkv.view(len(qkv), sum(counts), heads.size).split_with_sizes(counts, dim=1)


def _draw(logits: Tensor, table: SamplingTable, slot: int, position: int) -> int:
    if not logits.max().isfinite():
        return NO_TOKEN
    if (temperature := float(table.temperature[slot])) == 0:
        return int(logits.argmax())
    weights = ((logits.double() - logits.max()) / temperature).exp()
    descending, order = logits.sort(descending=True)
    if 0 < (top_k := int(table.top_k[slot])) < len(logits):
        weights[logits < descending[top_k - 1]] = 0
    if (top_p := float(table.top_p[slot])) < 1:
        mass = weights[order].cumsum(0)
        weights[logits < descending[torch.searchsorted(mass, top_p * mass[-1])]] = 0
    weights[weights < float(table.min_p[slot])] = 0
    uniform = _noise(int(table.noise_key[slot]), position, len(logits))
    return int((-torch.log1p(-uniform) / weights).argmin())


def _noise(key: int, position: int, tokens: int) -> Tensor:
    """Uniform on (0, 1) for each token: SplitMix64's output function, applied to a counter."""
    counters = np.arange(tokens, dtype=np.uint64) + np.uint64(position << 32)
    bits = counters * np.uint64(0x9E3779B97F4A7C15) + np.uint64(key % 2**64)
    bits = (bits ^ bits >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ bits >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return torch.from_numpy(((bits >> np.uint64(32)) + 0.5) * 2.0**-32)
