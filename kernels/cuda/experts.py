"""A mixture of experts: choosing them, sorting rows by them, and adding up their results."""

import triton
import triton.language as tl
from torch import Tensor

from lockstep.kernels.cuda.launch import Launch
from lockstep.kernels.cuda.primitives import load_fresh
from lockstep.kernels.operands import ExpertGroups, Routing

_TILE = 1024


def route(scores: Tensor, routing: Routing) -> Launch:
    tokens, experts = scores.shape
    constants = {
        "EXPERTS": experts,
        "PADDED": triton.next_power_of_2(experts),
        "CHOICES": routing.experts.shape[1],
    }
    return Launch(
        _route, (tokens,), (scores, routing.experts, routing.weights), constants | {"num_warps": 1}
    )


def group_rows(routing: Routing, experts: int, tile_rows: int) -> tuple[ExpertGroups, Launch]:
    """The groups for a matmul with tiles of `tile_rows`, and the launch that fills them in."""
    rows, new = routing.experts.numel(), routing.experts.new_empty
    groups = ExpertGroups(new(rows), new(experts + 1), new(experts + 1))
    arguments = (routing.experts, new(experts + 1), *groups, rows, tile_rows)
    constants = {"EXPERTS": experts, "PADDED": triton.next_power_of_2(experts + 1), "TILE": _TILE}
    return groups, Launch(_group_rows, (1,), arguments, constants | {"num_warps": 8})


def add_experts(results: Tensor, routing: Routing, out: Tensor) -> Launch:
    tokens, width = out.shape
    return Launch(
        _add_experts,
        (tokens, triton.cdiv(width, _TILE)),
        (results, results.stride(0), routing.weights, out, out.stride(0)),
        {"WIDTH": width, "CHOICES": routing.weights.shape[1], "TILE": _TILE},
    )


@triton.jit
def _route(
    scores: tl.tensor,
    experts: tl.tensor,
    weights: tl.tensor,
    EXPERTS: tl.constexpr,
    PADDED: tl.constexpr,
    CHOICES: tl.constexpr,
) -> None:
    token, expert = tl.program_id(0), tl.arange(0, PADDED)
    score = tl.load(scores + token * EXPERTS + expert, expert < EXPERTS, -1e30)
    score = tl.where(score > -1e30, score, -1e30)  # a NaN ranks last
    left = score  # the lowest index wins a tie, so padding is never chosen
    for _ in range(CHOICES):
        best = tl.min(tl.where(left == tl.max(left), expert, PADDED))
        left = tl.where(expert == best, float("-inf"), left)
    is_chosen = left < score
    weight = tl.where(is_chosen, tl.exp(score - tl.max(score)), 0.0)
    place = token * CHOICES + tl.cumsum(is_chosen.to(tl.int32), 0) - 1
    tl.store(experts + place, expert, is_chosen)
    tl.store(weights + place, weight / tl.sum(weight), is_chosen)


@triton.jit(do_not_specialize=["rows", "tile_rows"])
def _group_rows(
    experts: tl.tensor,
    cursors: tl.tensor,
    sorted_rows: tl.tensor,
    row_offsets: tl.tensor,
    tile_offsets: tl.tensor,
    rows: tl.tensor,
    tile_rows: tl.tensor,
    EXPERTS: tl.constexpr,
    PADDED: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """A counting sort. An expert's rows fall in any order, which changes no row's result."""
    expert, one = tl.arange(0, PADDED), tl.full((TILE,), 1, tl.int32)
    is_entry = expert <= EXPERTS
    tl.store(cursors + expert, 0, is_entry)
    tl.debug_barrier()
    for start in range(0, rows, TILE):
        row = start + tl.arange(0, TILE)
        tl.atomic_add(cursors + tl.load(experts + row, row < rows, 0), one, row < rows, "relaxed")
    tl.debug_barrier()

    counts = load_fresh(cursors + expert, is_entry, 0)
    tiles, offsets = tl.cdiv(counts, tile_rows), tl.cumsum(counts, 0) - counts
    tl.store(row_offsets + expert, offsets, is_entry)
    tl.store(tile_offsets + expert, tl.cumsum(tiles, 0) - tiles, is_entry)
    tl.debug_barrier()  # more threads may read a count than write its cursor
    tl.store(cursors + expert, offsets, is_entry)
    tl.debug_barrier()
    for start in range(0, rows, TILE):
        row = start + tl.arange(0, TILE)
        cursor = cursors + tl.load(experts + row, row < rows, 0)
        tl.store(sorted_rows + tl.atomic_add(cursor, one, row < rows, "relaxed"), row, row < rows)


@triton.jit
def _add_experts(
    results: tl.tensor,
    results_stride: tl.tensor,
    weights: tl.tensor,
    out: tl.tensor,
    out_stride: tl.tensor,
    WIDTH: tl.constexpr,
    CHOICES: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * TILE + tl.arange(0, TILE)
    total = tl.load(out + token * out_stride + column, column < WIDTH, 0.0).to(tl.float32)
    for choice in tl.static_range(CHOICES):
        row = token * CHOICES + choice
        result = tl.load(results + row * results_stride + column, column < WIDTH, 0.0)
        total += tl.load(weights + row) * result.to(tl.float32)
    tl.store(out + token * out_stride + column, total.to(out.dtype.element_ty), column < WIDTH)
