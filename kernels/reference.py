"""The back end in plain PyTorch: slow, short, and what the others are tested against.

PyTorch picks summation orders by shape, so it is accurate but not batch-invariant.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from operator import itemgetter

import torch
from torch import Tensor
from torch.nn.functional import gelu, silu

from lockstep.kernels.interface import Kernels, normed
from lockstep.kernels.layout import BLOCK_TOKENS, SCALE_BYTES, Activation, Heads
from lockstep.kernels.operands import Batch, Matrix, Norm, Routing
from lockstep.kernels.quantised import Quantised

_ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    "none": lambda x: x,
    "silu": silu,
    "gelu": gelu,
    "gelu_tanh": lambda x: gelu(x, approximate="tanh"),
}


class ReferenceKernels(Kernels):
    description = "PyTorch reference (not batch-invariant)"
    is_batch_invariant = False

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
                normed(rotated, Norm(norm.gain.chunk(2)[kind], norm.epsilon))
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


def _split_heads(qkv: Tensor, heads: Heads) -> Sequence[Tensor]:
    counts = [heads.queries, heads.key_values, heads.key_values]
    return qkv.view(len(qkv), sum(counts), heads.size).split_with_sizes(counts, dim=1)
