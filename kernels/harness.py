"""Runs operations on any kernel path, with inputs and results on the CPU, to compare the paths.

The tests use it, and so does `lockstep doctor --gpu`.
"""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from lockstep.kernels.interface import Kernels
from lockstep.kernels.layout import Heads, blocks_for
from lockstep.kernels.operands import Batch, Routing, SamplingTable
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


def route(kernels: Kernels, scores: Tensor, choices: int) -> tuple[Tensor, Tensor]:
    """Each token's experts, and their weights."""
    weights = torch.empty(len(scores), choices, device=kernels.device)
    routing = Routing(torch.empty_like(weights, dtype=torch.int32), weights)
    kernels.route(scores.to(kernels.device), routing)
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
    kernels.expert_linear(x, stack, kernels.group_by_expert(routing, len(experts)), out, "silu")
    return out.cpu()


def attend_in_chunks(
    kernels: Kernels,
    heads: Heads,
    sequences: Sequence[Tensor],
    chunk: int,
    cache_type: torch.dtype = torch.float32,
    slopes: Tensor | None = None,
) -> Tensor:
    """Each step takes `chunk` more tokens of every sequence. Unwritten cache holds NaN."""
    device, longest = kernels.device, max(map(len, sequences))
    blocks = len(sequences) * blocks_for(longest)
    shape = (blocks, *kernels.cache_block_shape(heads, cache_type))
    cache = torch.empty(shape, dtype=cache_type, device=device)
    cache.view(torch.int8).fill_(-1)  # a NaN, in every type of float
    tables = torch.randperm(blocks, dtype=torch.int32).view(len(sequences), -1).to(device)
    angles = torch.arange(longest).outer(10_000 ** -(torch.arange(0, heads.size, 2) / heads.size))
    rotations = torch.cat([angles.cos(), angles.sin()], 1).to(device)
    slopes = None if slopes is None else slopes.to(device)
    results = [torch.empty(len(each), heads.queries * heads.size) for each in sequences]

    for start in range(0, longest, chunk):
        parts = [sequence[start : start + chunk] for sequence in sequences]
        places = [(slot, start + at) for slot, part in enumerate(parts) for at in range(len(part))]
        slots, positions = torch.tensor(places, dtype=torch.int32).T.contiguous().to(device)
        starts = slots.new_tensor([0, *accumulate(map(len, parts))]) if chunk > 1 else None
        batch = kernels.plan_attention(heads, Batch(slots, positions, tables, starts))
        qkv = torch.cat(parts).to(device)
        out = qkv.new_empty(len(places), heads.queries * heads.size)
        kernels.rope_and_cache(qkv, rotations, heads, batch, cache)
        kernels.attend(qkv, heads, batch, cache, out, slopes)
        for result, rows in zip(results, out.cpu().split(list(map(len, parts))), strict=True):
            result[start : start + chunk] = rows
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
