"""The back end in plain PyTorch: slow, short, and what the others are tested against.

PyTorch picks summation orders by shape, so it is accurate but not batch-invariant.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from operator import itemgetter

import torch
from torch import Tensor
from torch.nn.functional import silu, softplus

from lockstep.kernels.interface import ACTIVATIONS, FP8_CACHE, Kernels, normed
from lockstep.kernels.layout import BLOCK_TOKENS, SCALE_BYTES, Activation, Heads
from lockstep.kernels.operands import (
    NO_BLOCK,
    Batch,
    LatentCache,
    LoRA,
    Matrix,
    Norm,
    Recurrence,
    Routing,
    lora_copies,
)
from lockstep.kernels.quantised import Quantised

_CODES = {torch.int8: (torch.int8, 127), FP8_CACHE: (torch.float8_e4m3fn, 448)}  # and the largest
_Places = tuple[Tensor, Tensor]  # blocks, and offsets in them


class ReferenceKernels(Kernels):
    description = "PyTorch reference (not batch-invariant)"
    is_batch_invariant = False

    def _arrange(self, parts: Sequence[Tensor], gated: bool) -> Tensor:
        return torch.cat(list(parts))

    cache_head_axis = 2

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
        out.copy_(ACTIVATIONS[activation](self._matmul(x, weights)))

    def add_linear(self, x: Tensor, weights: Matrix, out: Tensor) -> None:
        out.add_(self._matmul(x, weights))

    def gated_linear(
        self, x: Tensor, weights: Matrix, out: Tensor, activation: Activation = "silu"
    ) -> None:
        gate, up = self._matmul(x, weights).tensor_split(2, dim=-1)
        up = up.clamp(-7, 7) + 1 if activation == "swigluoai" else up
        out.copy_(ACTIVATIONS[activation](gate) * up)

    def expert_linear(
        self,
        x: Tensor,
        weights: Matrix,
        routing: Routing,
        out: Tensor,
        activation: Activation = "none",
        gated: bool = False,
    ) -> None:
        copies = None if self.adapters is None else lora_copies(self.adapters, routing, weights)
        for row, expert in enumerate(routing.experts.flatten().tolist()):
            if expert == len(weights.data):
                out[row] = 0
                continue
            inputs = x[row * len(x) // len(out), None]
            kernels = self.with_adapters(None if copies is None else copies[row, None])
            multiply = kernels.gated_linear if gated else kernels.linear
            multiply(inputs, weights.map(itemgetter(expert)), out[row, None], activation)

    def _matmul(self, x: Tensor, weights: Matrix) -> Tensor:
        sums = x.float() @ _widened(weights).T
        if weights.lora and self.adapters is not None:
            _add_lora(x.float(), weights.lora, self.adapters, sums)
        return sums + (0 if weights.bias is None else weights.bias)

    def rope_and_cache(
        self,
        qkv: Tensor,
        rotations: Tensor | None,
        heads: Heads,
        batch: Batch,
        cache: Tensor,
        norm: Norm | None = None,
        query_scales: Tensor | None = None,
    ) -> None:
        counts = [heads.queries, heads.key_values, heads.key_values]
        stored = qkv.view(len(qkv), sum(counts), heads.size).split_with_sizes(counts, dim=1)
        parts = [part.float() for part in stored]
        if norm:
            for kind, gain in enumerate(norm.gain.split(heads.size)):
                parts[kind] = normed(parts[kind], Norm(gain, norm.epsilon))
        if rotations is not None:
            parts[:2] = [_rotated(part, rotations[batch.rotation_rows]) for part in parts[:2]]
        if query_scales is not None:
            parts[0] = parts[0] * query_scales[batch.positions, None, None]
        stored[0].copy_(parts[0])
        if heads.key_values:
            _write(cache, batch, torch.stack(parts[1:], dim=1).to(qkv.dtype))

    def attend(
        self,
        qkv: Tensor,
        heads: Heads,
        batch: Batch,
        cache: Tensor,
        out: Tensor,
        slopes: Tensor | None = None,
        sinks: Tensor | None = None,
    ) -> None:
        kv_heads = (torch.arange(heads.queries) + heads.group_offset) // heads.group_size

        def read(places: _Places) -> Sequence[Tensor]:
            return _uncached(cache[places])[:, :, kv_heads].unbind(1)

        queries = qkv[:, : heads.queries * heads.size].unflatten(1, (heads.queries, heads.size))
        _attend(queries, heads, batch, read, out, slopes, sinks)

    def rope_and_cache_latent(
        self,
        rope_queries: Tensor,
        kv: Tensor,
        norm: Norm,
        rotations: Tensor,
        batch: Batch,
        cache: LatentCache,
    ) -> None:
        turns, size = rotations[batch.positions], rotations.shape[1]
        queries = rope_queries.unflatten(1, (rope_queries.shape[1] // size, size))
        queries.copy_(_rotated(queries, turns))
        _write(cache.latents, batch, normed(kv[:, :-size], norm).to(kv.dtype))
        _write(cache.rope_keys, batch, _rotated(kv[:, None, -size:], turns)[:, 0].to(kv.dtype))

    def attend_latent(
        self,
        queries: Tensor,
        rope_queries: Tensor,
        heads: Heads,
        batch: Batch,
        cache: LatentCache,
        out: Tensor,
    ) -> None:
        def read(places: _Places) -> Sequence[Tensor]:
            latents, rope_keys = (_uncached(part[places])[:, None] for part in cache)
            return torch.cat([latents, rope_keys], dim=2), latents

        if heads.queries:
            parts = [part.unflatten(1, (heads.queries, -1)) for part in (queries, rope_queries)]
            _attend(torch.cat(parts, dim=2), heads, batch, read, out)

    def causal_conv(
        self, x: Tensor, taps: Tensor, bias: Tensor, batch: Batch, state: Tensor, out: Tensor
    ) -> None:
        def advance(token: int, before: Tensor) -> Tensor:
            inputs = torch.cat([before, x[token].float()]).view(taps.shape)
            out[token] = silu((inputs * taps).sum(0) + bias)
            return inputs[1:]

        _scan(batch, state, advance)

    def linear_attention(
        self,
        qkv: Tensor,
        gates: Tensor,
        recurrence: Recurrence,
        batch: Batch,
        state: Tensor,
        out: Tensor,
    ) -> None:
        heads, skip = recurrence.heads, recurrence.skip
        count, width = heads.values, heads.keys * heads.key_size
        key_heads = (torch.arange(count) + heads.group_offset) // heads.group_size

        def advance(token: int, before: Tensor) -> Tensor:
            row, a, b = (
                qkv[token].float(),
                gates[token, :count].float(),
                gates[token, count:].float(),
            )
            q, k = row[: 2 * width].view(2, heads.keys, heads.key_size, 1)[:, key_heads]
            v = row[2 * width :].view(count, heads.value_size)
            step = softplus(a + recurrence.step_bias)[:, None]
            decay = torch.exp(-recurrence.decay_rate[:, None] * step)
            memory: Tensor = before.view(count, heads.key_size, heads.value_size) * decay[:, None]
            if skip is None:
                q, k = (
                    each * (each.square().sum(1, keepdim=True) + 1e-6).rsqrt() for each in (q, k)
                )
                memory = memory + k * (b.sigmoid()[:, None] * (v - (memory * k).sum(1)))[:, None]
                out[token] = (memory * q).sum(1).flatten() * heads.key_size**-0.5
            else:
                memory = memory + k * (step * v)[:, None]
                out[token] = ((memory * q).sum(1) + skip[:, None] * v).flatten()
            return memory

        _scan(batch, state, advance)


def _attend(
    queries: Tensor,
    heads: Heads,
    batch: Batch,
    read: Callable[[_Places], Sequence[Tensor]],
    out: Tensor,
    slopes: Tensor | None = None,
    sinks: Tensor | None = None,
) -> None:
    """queries: `[tokens, heads, size]`. `read` gives the keys and the values at some places."""
    if sinks is None:
        sinks = torch.full((heads.queries,), -torch.inf, device=out.device)
    for slot in batch.slots.unique():
        tokens = batch.slots == slot
        positions = batch.positions[tokens]
        last_keys = positions if batch.last_keys is None else batch.last_keys[tokens]
        end = int(last_keys.max()) + 1
        window = heads.window or end
        past = torch.arange(max(0, int(positions.min()) - window + 1), end, device=out.device)
        keys, values = read((batch.block_tables[slot, past // BLOCK_TOKENS], past % BLOCK_TOKENS))
        scores = torch.einsum("qhd,khd->hqk", queries[tokens].float(), keys)
        scores *= heads.scale or heads.size**-0.5
        if heads.softcap:
            scores = heads.softcap * torch.tanh(scores / heads.softcap)
        ages = positions[:, None] - past
        if slopes is not None:
            scores -= slopes[:, None, None] * ages
        scores = scores.masked_fill((past > last_keys[:, None]) | (ages >= window), -torch.inf)
        scores = torch.cat([scores, sinks[:, None, None].expand(-1, len(positions), 1)], dim=2)
        weights = scores.softmax(-1)[..., :-1]
        out[tokens] = torch.einsum("hqk,khd->qhd", weights, values).flatten(1).to(out.dtype)


def _scan(batch: Batch, state: Tensor, advance: Callable[[int, Tensor], Tensor]) -> None:
    """Carries each sequence's state through `advance(token, state)`."""
    assert batch.state_sources is not None
    assert batch.state_targets is not None
    for token, position in enumerate(batch.positions.tolist()):
        if position == 0:
            current = torch.zeros_like(state[0])
        elif token == 0 or batch.slots[token] != batch.slots[token - 1]:
            current = state[batch.state_sources[token]]
        current = advance(token, current).flatten()
        if (target := int(batch.state_targets[token])) != NO_BLOCK:
            state[target] = current


def _rotated(heads: Tensor, rotations: Tensor) -> Tensor:
    (first, second), (cos, sin) = heads.float().chunk(2, -1), rotations[:, None].chunk(2, -1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1)


def _add_lora(x: Tensor, lora: LoRA, copies: Tensor, sums: Tensor) -> None:
    for copy in copies[copies >= 0].unique().tolist():
        rows = copies == copy
        for part, rank in enumerate(lora.ranks[copy].tolist()):
            if rank:
                own = slice(*lora.edges[part : part + 2])
                a, b = lora.a[copy, part, :rank].float(), lora.b[copy, :rank, own].float()
                sums[rows, own] = lora.scales[copy, own] * (sums[rows, own] + x[rows] @ a.T @ b)


def _widened(weights: Matrix, rows: Tensor | slice = slice(None)) -> Tensor:
    if (scaling := weights.scaling) is None:
        return weights.data[rows].float()
    return Quantised(weights.data[rows], replace(scaling, scales=scaling.scales[rows])).widened()


def _write(cache: Tensor, batch: Batch, entries: Tensor) -> None:
    if cache.dtype in _CODES:
        kind, largest = _CODES[cache.dtype]
        scales = entries.float().abs().amax(-1, keepdim=True).clamp(1e-30) / largest
        codes = (entries / scales if kind.is_floating_point else (entries / scales).round()).to(
            kind
        )
        scale_bytes = scales.flatten().view(cache.dtype).view(*scales.shape[:-1], SCALE_BYTES)
        entries = torch.cat([codes.view(cache.dtype), scale_bytes], -1)
    blocks = batch.block_tables[batch.slots, batch.positions // BLOCK_TOKENS]
    cache[blocks, batch.positions % BLOCK_TOKENS] = entries.to(cache.dtype)


def _uncached(entries: Tensor) -> Tensor:
    if entries.dtype not in _CODES:
        return entries.float()
    codes = entries[..., :-SCALE_BYTES].view(_CODES[entries.dtype][0]).float()
    scales = entries[..., -SCALE_BYTES:].flatten().clone().view(torch.float32)
    return codes * scales.view(*codes.shape[:-1], 1)
