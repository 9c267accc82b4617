"""A mixture of experts: choosing them, listing each one's rows, and adding up their results."""

import triton
import triton.language as tl
from torch import Tensor

from lockstep.kernels.cuda.launch import Launch
from lockstep.kernels.interface import Routing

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


def list_members(routing: Routing, members: Tensor) -> Launch:
    """members: [experts, 1 + tokens], each expert's number of rows and then those rows."""
    arguments = (routing.experts, routing.experts.numel(), members, members.stride(0))
    return Launch(_list_members, (len(members),), arguments, {"TILE": _TILE})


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
    wins_tie = (score[None, :] == score[:, None]) & (expert[None, :] < expert[:, None])
    is_chosen = tl.sum(((score[None, :] > score[:, None]) | wins_tie).to(tl.int32), 1) < CHOICES
    weight = tl.where(is_chosen, tl.exp(score - tl.max(score)), 0.0)
    place = token * CHOICES + tl.cumsum(is_chosen.to(tl.int32), 0) - 1
    tl.store(experts + place, expert, is_chosen)
    tl.store(weights + place, weight / tl.sum(weight), is_chosen)


@triton.jit(do_not_specialize=["rows", "members_stride"])
def _list_members(
    experts: tl.tensor,
    rows: tl.tensor,
    members: tl.tensor,
    members_stride: tl.tensor,
    TILE: tl.constexpr,
) -> None:
    expert = tl.program_id(0)
    listing, count = members + expert * members_stride, tl.zeros((), tl.int32)
    for start in range(0, rows, TILE):
        row = start + tl.arange(0, TILE)
        is_mine = tl.load(experts + row, row < rows, -1) == expert
        tl.store(listing + count + tl.cumsum(is_mine.to(tl.int32), 0), row, is_mine)
        count += tl.sum(is_mine.to(tl.int32))
    tl.store(listing, count)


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
