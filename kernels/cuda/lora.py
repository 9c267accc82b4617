"""Adds each row's adapter to a matmul's sums, and then finishes them.

Rows are sorted by adapter, as they are by expert, and the first factor runs as a stack of experts.
The kernel here multiplies by the second, sixteen ranks at a time, so that neither the tile nor the
size of a slot decides the order of a sum.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from lockstep.kernels.cuda.launch import Launch
from lockstep.kernels.cuda.matmul import Epilogue
from lockstep.kernels.cuda.matmul_kernels import finish
from lockstep.kernels.cuda.primitives import locate
from lockstep.kernels.operands import LORA_RANK_UNIT, ExpertGroups, LoRA, Matrix, Routing

_TILE_OUTPUTS = 32  # too few for `wgmma`, which a loop this short could not keep busy
_RANK_UNIT = tl.constexpr(LORA_RANK_UNIT)


def as_routing(copies: Tensor, lora: LoRA, experts: int) -> Routing:
    """Each row's copy as its one expert. Rows with no adapter go last, in a slot of their own."""
    chosen = torch.where(copies < 0, copies + len(lora.a) + experts, copies)[:, None]
    return Routing(chosen, chosen)


def first_factors(lora: LoRA) -> Matrix:
    stack = lora.a.flatten(1, 2)
    return Matrix(stack, stack.shape[1])


def expand(
    low: Tensor,
    sums: Tensor,
    weights: Matrix,
    groups: ExpertGroups,
    tile_rows: int,
    epilogue: Epilogue,
    out: Tensor,
) -> Launch:
    """low: `[rows, parts * rank]`. sums: `[rows, outputs]` float32, as the matmul left them."""
    lora = weights.lora
    assert lora is not None
    (rows, outputs), (copies, parts, rank, _) = sums.shape, lora.a.shape
    count = len(groups.row_offsets) - 1
    row_tiles = min(rows, triton.cdiv(rows, tile_rows) + count - 1)
    return Launch(
        _expand,
        (row_tiles, triton.cdiv(outputs, _TILE_OUTPUTS)),
        (low, sums, lora.b, lora.scales, lora.ranks, *groups, weights.bias, out, out.stride(0)),
        {
            "COPIES": copies,
            "EXPERTS": count - copies,
            "PARTS": parts,
            "RANK": rank,
            "EDGES": lora.edges,
            "MODE": epilogue.mode,
            "ACTIVATION": epilogue.activation,
            "TILE_ROWS": tile_rows,
            "TILE_OUTPUTS": _TILE_OUTPUTS,
            "num_warps": 4 if tile_rows < 128 else 8,
        },
    )


@triton.jit
def _expand(
    low: tl.tensor,
    sums: tl.tensor,
    b: tl.tensor,
    scales: tl.tensor,
    ranks: tl.tensor,
    sorted_rows: tl.tensor,
    row_offsets: tl.tensor,
    tile_offsets: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    out_stride: tl.tensor,
    COPIES: tl.constexpr,
    EXPERTS: tl.constexpr,
    PARTS: tl.constexpr,
    RANK: tl.constexpr,
    EDGES: tl.constexpr,
    MODE: tl.constexpr,
    ACTIVATION: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_OUTPUTS: tl.constexpr,
) -> None:
    OUTPUTS: tl.constexpr = EDGES[PARTS]
    if tl.program_id(0) >= tl.load(tile_offsets + COPIES + EXPERTS):
        return
    copy, nth_tile = locate(tile_offsets, COPIES + EXPERTS, tl.program_id(0))
    entry = tl.load(row_offsets + copy) + nth_tile * TILE_ROWS + tl.arange(0, TILE_ROWS)
    is_row = entry < tl.load(row_offsets + copy + 1)
    row = tl.load(sorted_rows + entry, is_row, 0).to(tl.int64)

    first_output = tl.program_id(1) * TILE_OUTPUTS
    output = tl.minimum(first_output + tl.arange(0, TILE_OUTPUTS), OUTPUTS - 1)
    column = output // 2 + output % 2 * (OUTPUTS // 2) if MODE == "gate" else output  # of `b`
    total = tl.load(sums + row[None, :] * OUTPUTS + output[:, None], is_row[None, :], 0.0)
    own_b = b + copy.to(tl.int64) * RANK * OUTPUTS + column[:, None]
    for part in tl.static_range(PARTS):
        rank = tl.load(ranks + copy * PARTS + part, copy < COPIES, 0)
        is_own = tl.where((column >= EDGES[part]) & (column < EDGES[part + 1]), rank, 0) > 0
        if tl.max(is_own.to(tl.int32)) > 0:
            gain = tl.zeros_like(total)
            for first in range(0, rank, _RANK_UNIT):
                j = first + tl.arange(0, _RANK_UNIT)
                left = tl.load(own_b + j[None, :] * OUTPUTS, is_own[:, None], 0.0)
                lows = low + (row[None, :] * PARTS + part) * RANK + j[:, None]
                gain = tl.dot(left, tl.load(lows, is_row[None, :], 0.0), gain)
            scale = tl.load(scales + copy * OUTPUTS + column, is_own, 1.0)
            total = tl.where(is_own[:, None], (total + gain) * scale[:, None], total)
    if bias is not None:
        bias += copy % EXPERTS * OUTPUTS
    finish(total, bias, out, out_stride, row, is_row, first_output, OUTPUTS, MODE, ACTIVATION)
