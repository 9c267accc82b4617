"""Runs operations on any kernel path, with inputs and results on the CPU, to compare the paths.

The tests use it, and so does `lockstep doctor --gpu`.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from lockstep.kernels.interface import Kernels
from lockstep.kernels.layout import BLOCK_TOKENS, CONV_TAPS, Heads, RecurrentHeads, blocks_for
from lockstep.kernels.operands import (
    NO_BLOCK,
    SOFTMAX_ROUTER,
    Batch,
    LatentCache,
    Norm,
    Recurrence,
    Router,
    Routing,
    SamplingTable,
)
from lockstep.kernels.quantised import Quantised

Weights = Tensor | Quantised


def matmuls(kernels: Kernels, x: Tensor, first: Weights, second: Weights) -> Tensor:
    """All three epilogues, side by side in one buffer, which makes every output strided."""
    x, count = x.to(kernels.device), len(first)
    out = x.new_ones(len(x), 4 * count)
    kernels.linear(x, kernels.pack([first, second]), out[:, : 2 * count])
    kernels.add_linear(x, kernels.pack([first]), out[:, 2 * count : 3 * count])
    kernels.gated_linear(x, kernels.pack_gated(first, second), out[:, 3 * count :])
    return out.view(len(x), 4, count).cpu()


def rank_major(x: Tensor, ranks: int, share: int) -> Tensor:
    """`x` as an all-gather leaves it, with NaN in the columns to spare."""
    padded = pad(x, (0, ranks * share - x.shape[1]), value=torch.nan)
    return padded.view(len(x), ranks, share).transpose(0, 1).contiguous()


def route(
    kernels: Kernels, scores: Tensor, choices: int, router: Router = SOFTMAX_ROUTER
) -> tuple[Tensor, Tensor]:
    """Each token's experts, and their weights."""
    weights = torch.empty(len(scores), choices, device=kernels.device)
    routing = Routing(torch.empty_like(weights, dtype=torch.int32), weights)
    bias, scales = (
        None if it is None else it.to(kernels.device) for it in (router.bias, router.scales)
    )
    kernels.route(scores.to(kernels.device), routing, replace(router, bias=bias, scales=scales))
    return routing.experts.cpu(), weights.cpu()


def expert_matmuls(
    kernels: Kernels, x: Tensor, experts: Sequence[Weights], chosen: Tensor | None = None
) -> Tensor:
    """Each row meets its `chosen` experts, or else two of them in turn, which gate themselves."""
    if chosen is None:
        chosen = torch.arange(2 * len(x)).view(-1, 2) % len(experts)
    x = x.to(kernels.device)
    stack = kernels.pack_experts((kernels.pack_gated(each, each) for each in experts), len(experts))
    routing = Routing(chosen.int().to(x.device), torch.ones(chosen.shape, device=x.device))
    out = x.new_empty(chosen.numel(), len(experts[0]))
    kernels.expert_linear(
        x, stack, kernels.group_by_expert(routing, len(experts)), out, "silu", True
    )
    return out.cpu()


def attend_in_chunks(
    kernels: Kernels,
    heads: Heads,
    sequences: Sequence[Tensor],
    chunk: int,
    cache_type: torch.dtype = torch.float32,
    slopes: Tensor | None = None,
    sinks: Tensor | None = None,
    run: int = 0,
) -> Tensor:
    """Each step takes `chunk` more tokens of every sequence. Blocks behind a window become NaN.

    With `run`, which must divide `chunk`, each so many tokens see each other.
    """
    cache = _blank_cache(
        kernels, sequences, kernels.cache_block_shape(heads, cache_type), cache_type
    )
    rotations = _rotations(kernels, sequences, heads.size)
    slopes, sinks = (None if each is None else each.to(kernels.device) for each in (slopes, sinks))

    def step(qkv: Tensor, batch: Batch, out: Tensor) -> None:
        passed = max(0, int(batch.positions[0]) + 1 - (heads.window or 2**30)) // BLOCK_TOKENS
        cache.view(torch.int8)[batch.block_tables[:, :passed]] = -1
        if run:
            lengths = batch.slots.new_tensor(list(map(len, sequences)))[batch.slots]
            ends = torch.minimum(batch.positions // run * run + run, lengths)
            batch = replace(batch, last_keys=ends - 1)
        batch = kernels.plan_attention(heads, batch)
        kernels.rope_and_cache(qkv, rotations, heads, batch, cache)
        kernels.attend(qkv, heads, batch, cache, out, slopes, sinks)

    return _in_chunks(kernels, sequences, chunk, heads.queries * heads.size, step)


def attend_latent_in_chunks(
    kernels: Kernels,
    heads: Heads,
    rope_size: int,
    sequences: Sequence[Tensor],
    chunk: int,
    cache_type: torch.dtype = torch.float32,
) -> Tensor:
    """A row has the latent queries, their rotated parts, a latent and its rotated part."""
    shapes = (kernels.latent_block_shape(size, cache_type) for size in (heads.size, rope_size))
    cache = LatentCache(*(_blank_cache(kernels, sequences, each, cache_type) for each in shapes))
    rotations = _rotations(kernels, sequences, rope_size)
    norm = Norm(torch.linspace(0.5, 1.5, heads.size, device=kernels.device), 1e-6)
    widths = [heads.queries * heads.size, heads.queries * rope_size, heads.size + rope_size]

    def step(rows: Tensor, batch: Batch, out: Tensor) -> None:
        queries, rotated, kv = (each.contiguous() for each in rows.split_with_sizes(widths, 1))
        kernels.rope_and_cache_latent(rotated, kv, norm, rotations, batch, cache)
        kernels.attend_latent(
            queries, rotated, heads, kernels.plan_attention(heads, batch), cache, out
        )

    return _in_chunks(kernels, sequences, chunk, widths[0], step)


def recur_in_chunks(
    kernels: Kernels, heads: RecurrentHeads, is_mamba: bool, sequences: Sequence[Tensor], chunk: int
) -> Tensor:
    """The convolution and linear attention. A row has queries, keys and values, then two gates."""
    device, width, draws = kernels.device, heads.qkv_width, torch.Generator().manual_seed(0)
    taps, bias = (
        torch.randn(size, generator=draws).to(device) / 3 for size in ((CONV_TAPS, width), (width,))
    )
    rate, step_bias, skip = (torch.rand(heads.values, generator=draws).to(device) for _ in range(3))
    recurrence = Recurrence(heads, rate, step_bias, skip if is_mamba else None)
    widths = (CONV_TAPS - 1) * width, heads.state_width
    states = [torch.full((2 * len(sequences), each), torch.nan, device=device) for each in widths]

    def step(rows: Tensor, batch: Batch, out: Tensor) -> None:
        # Each sequence has two blocks. It goes on from the one that it wrote last.
        turn, slots = int(batch.positions[0]) // chunk % 2, batch.slots
        is_last = pad(slots[1:] != slots[:-1], (0, 1), value=True)
        targets = torch.where(is_last, 2 * slots + 1 - turn, NO_BLOCK)
        batch = replace(batch, state_sources=2 * slots + turn, state_targets=targets)
        convolved, gates = rows.new_empty(len(rows), width), rows[:, width:].float()
        gates = gates[:, : heads.values] if is_mamba else gates
        kernels.causal_conv(rows[:, :width], taps, bias, batch, states[0], convolved)
        kernels.linear_attention(convolved, gates, recurrence, batch, states[1], out)

    return _in_chunks(kernels, sequences, chunk, heads.values * heads.value_size, step)


def _blank_cache(
    kernels: Kernels, sequences: Sequence[Tensor], shape: tuple[int, ...], dtype: torch.dtype
) -> Tensor:
    blocks = len(sequences) * blocks_for(max(map(len, sequences)))
    cache = torch.empty(blocks, *shape, dtype=dtype, device=kernels.device)
    cache.view(torch.int8).fill_(-1)  # a NaN, in every type of float
    return cache


def _rotations(kernels: Kernels, sequences: Sequence[Tensor], size: int) -> Tensor:
    positions = torch.arange(max(map(len, sequences)))
    angles = positions.outer(10_000 ** -(torch.arange(0, size, 2) / size))
    return torch.cat([angles.cos(), angles.sin()], 1).to(kernels.device)


def _in_chunks(
    kernels: Kernels,
    sequences: Sequence[Tensor],
    chunk: int,
    width: int,
    step: Callable[[Tensor, Batch, Tensor], None],
) -> Tensor:
    """Calls `step(rows, batch, out)` for `chunk` more tokens of every sequence, until all end."""
    device, longest = kernels.device, max(map(len, sequences))
    blocks = torch.randperm(len(sequences) * blocks_for(longest), dtype=torch.int32)
    tables = blocks.view(len(sequences), -1).to(device)
    results = [torch.empty(len(each), width) for each in sequences]
    for start in range(0, longest, chunk):
        parts = [sequence[start : start + chunk] for sequence in sequences]
        places = [(slot, start + at) for slot, part in enumerate(parts) for at in range(len(part))]
        slots, positions = torch.tensor(places, dtype=torch.int32).T.contiguous().to(device)
        starts = slots.new_tensor([0, *accumulate(map(len, parts))]) if chunk > 1 else None
        rows = torch.cat(parts).to(device)
        step(rows, Batch(slots, positions, tables, starts), out := rows.new_empty(len(rows), width))
        for result, some in zip(results, out.cpu().split(list(map(len, parts))), strict=True):
            result[start : start + chunk] = some
    return torch.cat(results)


def table_of(slots: int, positions: int = 64, **columns: Any) -> SamplingTable:
    table = SamplingTable.allocate(slots, positions, torch.device("cpu"))
    neutral = {"temperature": 1, "top_p": 1, "repetition_penalty": 1}
    for name, values in (neutral | {"noise_key": torch.arange(slots) - 3} | columns).items():
        getattr(table, name)[:] = values
    return table


def moved(table: SamplingTable, device: torch.device) -> SamplingTable:
    return SamplingTable(*(column.to(device) for column in vars(table).values()))


def mixed_settings(rows: int, vocabulary: int) -> tuple[Tensor, SamplingTable]:
    """Logits, a quarter of them full of ties, and a table with every kind of setting."""

    def any_of(*values: float) -> Tensor:
        return torch.tensor(values)[torch.randint(len(values), (rows,))]

    logits = torch.randn(rows, vocabulary) * 3
    logits[: rows // 4].round_()
    return logits, table_of(
        rows,
        temperature=any_of(0, 1e-30, 0.3, 1, 2, 1000),
        top_k=any_of(-1, 0, 1, 5, 40, 5000),
        top_p=any_of(0, 0.1, 0.8, 0.99, 1),
        min_p=any_of(0, 0, 0.05, 1),
    )


def draw(kernels: Kernels, logits: Tensor, table: SamplingTable, position: int = 5) -> Tensor:
    device = kernels.device
    slots = torch.arange(len(logits), dtype=torch.int32, device=device)
    positions, tokens = torch.full_like(slots, position), torch.empty_like(slots)
    kernels.sample(logits.to(device), slots, positions, moved(table, device), tokens)
    return tokens.cpu()


def masked(kernels: Kernels, logits: Tensor, rows: Sequence[int], masks: Tensor) -> Tensor:
    logits, masks = logits.to(kernels.device, copy=True), masks.to(kernels.device)
    kernels.apply_bitmask(logits, masks.new_tensor(rows), masks)
    return logits.cpu()
