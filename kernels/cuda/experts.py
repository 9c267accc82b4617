"""A mixture of experts: choosing them, sorting rows by them, and adding up their results."""

import triton
import triton.language as tl
from torch import Tensor

from lockstep.kernels.cuda.launch import Launch
from lockstep.kernels.cuda.primitives import load_fresh
from lockstep.kernels.operands import ExpertGroups, Router, Routing

_TILE = 1024


def route(scores: Tensor, routing: Routing, router: Router) -> Launch:
    tokens, experts = scores.shape
    constants = {
        "GROUPS": router.groups,
        "PADDED_GROUPS": triton.next_power_of_2(router.groups),
        "CHOSEN_GROUPS": router.chosen_groups,
        "SIZE": experts // router.groups,
        "PADDED": triton.next_power_of_2(experts // router.groups),
        "CHOICES": routing.experts.shape[1],
        "IS_SIGMOID": router.is_sigmoid,
        "RENORMALISES": router.renormalises,
    }
    arguments = scores, router.bias, router.scales, routing.experts, routing.weights
    return Launch(_route, (tokens,), arguments, constants | {"num_warps": 1})


def group_rows(routing: Routing, experts: int, tile_rows: int) -> tuple[ExpertGroups, Launch]:
    """The groups for a matmul with tiles of `tile_rows`, and the launch that fills them in."""
    rows, new = routing.experts.numel(), routing.experts.new_empty
    groups = ExpertGroups(new(rows), new(experts + 1), new(experts + 1))
    arguments = (routing.experts, new(experts + 1), *groups, rows, tile_rows)
    constants = {"EXPERTS": experts, "PADDED": triton.next_power_of_2(experts + 1), "TILE": _TILE}
    return groups, Launch(_group_rows, (1,), arguments, constants | {"num_warps": 8})


def sum_experts(results: Tensor, routing: Routing, out: Tensor, adds: bool) -> Launch:
    tokens, width = out.shape
    return Launch(
        _sum_experts,
        (tokens, triton.cdiv(width, _TILE)),
        (results, results.stride(0), routing.weights, out, out.stride(0)),
        {"WIDTH": width, "CHOICES": routing.weights.shape[1], "TILE": _TILE, "ADDS": adds},
    )


@triton.jit
def _route(
    scores: tl.tensor,
    bias: tl.tensor,
    scales: tl.tensor,
    experts: tl.tensor,
    weights: tl.tensor,
    GROUPS: tl.constexpr,
    PADDED_GROUPS: tl.constexpr,
    CHOSEN_GROUPS: tl.constexpr,
    SIZE: tl.constexpr,  # of a group
    PADDED: tl.constexpr,
    CHOICES: tl.constexpr,
    IS_SIGMOID: tl.constexpr,
    RENORMALISES: tl.constexpr,
) -> None:
    token, lane = tl.program_id(0), tl.arange(0, PADDED_GROUPS * PADDED)
    expert, is_expert = lane // PADDED * SIZE + lane % PADDED, lane % PADDED < SIZE
    is_expert &= lane // PADDED < GROUPS
    merit = tl.load(scores + token * GROUPS * SIZE + expert, is_expert, -1e30)
    merit = tl.where(merit > -1e30, merit, -1e30)  # a NaN ranks last
    share = tl.sigmoid(merit) if IS_SIGMOID else tl.exp(merit - tl.max(merit))
    if IS_SIGMOID:
        merit = share if bias is None else share + tl.load(bias + expert, is_expert, 0.0)
    merit = tl.where(is_expert, merit, float("-inf"))
    if GROUPS > 1:
        groups = tl.reshape(merit, (PADDED_GROUPS, PADDED))
        is_first = tl.arange(0, PADDED)[None, :] == tl.argmax(groups, 1)[:, None]
        best_two = tl.max(groups, 1) + tl.max(tl.where(is_first, float("-inf"), groups), 1)
        is_kept = _is_among_best(best_two, CHOSEN_GROUPS)[:, None]
        merit = tl.reshape(tl.where(is_kept, groups, float("-inf")), merit.shape)
    is_chosen = _is_among_best(merit, CHOICES)

    if RENORMALISES:
        share /= tl.sum(tl.where(is_chosen, share, 0.0)) + 1e-20
    elif not IS_SIGMOID:
        share /= tl.sum(tl.where(is_expert, share, 0.0))
    if scales is not None:
        share *= tl.load(scales + expert, is_expert, 0.0)
    place = token * CHOICES + tl.cumsum(is_chosen.to(tl.int32), 0) - 1
    tl.store(experts + place, expert, is_chosen)
    tl.store(weights + place, share, is_chosen)


@triton.jit
def _is_among_best(merits: tl.tensor, COUNT: tl.constexpr) -> tl.tensor:
    """The first of equals wins. At least `COUNT` must be finite."""
    place, left = tl.arange(0, merits.shape[0]), merits
    for _ in range(COUNT):
        best = tl.min(tl.where(left == tl.max(left), place, merits.shape[0]))
        left = tl.where(place == best, float("-inf"), left)
    return left < merits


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
def _sum_experts(
    results: tl.tensor,
    results_stride: tl.tensor,
    weights: tl.tensor,
    out: tl.tensor,
    out_stride: tl.tensor,
    WIDTH: tl.constexpr,
    CHOICES: tl.constexpr,
    TILE: tl.constexpr,
    ADDS: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * TILE + tl.arange(0, TILE)
    total = tl.zeros((TILE,), tl.float32)
    if ADDS:
        total = tl.load(out + token * out_stride + column, column < WIDTH, 0.0).to(tl.float32)
    for choice in tl.static_range(CHOICES):
        row = token * CHOICES + choice
        result = tl.load(results + row * results_stride + column, column < WIDTH, 0.0)
        total += tl.load(weights + row) * result.to(tl.float32)
    tl.store(out + token * out_stride + column, total.to(out.dtype.element_ty), column < WIDTH)
