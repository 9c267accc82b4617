"""The matrix product.

The inputs are cut into at most four segments, by their number alone. Tensor cores sum a segment
from first to last, and the segments are added in order. A small product gives each segment to a
program of its own, to fill the device; a large one walks them in turn. The bits are the same.

The weights are the left operand in every variant. With 64 or more of their rows in each tile,
one row of inputs runs on the same instruction as thousands. Quantised weights are widened to the
inputs' type on their way there.
"""

from dataclasses import dataclass
from typing import Literal

import torch
import triton
import triton.language as tl
from torch import Tensor

from lockstep.kernels.cuda.activation import activate
from lockstep.kernels.cuda.launch import Launch
from lockstep.kernels.cuda.quantised import dequantised, scales_of, scheme_of
from lockstep.kernels.interface import Matrix
from lockstep.kernels.layout import Activation

_SEGMENTS = 4
_SEGMENT_UNIT = 256  # a multiple of every variant's depth
_MOST_SPLIT_TILES = 512  # more than this fill a device without splitting


@dataclass(frozen=True)
class Epilogue:
    mode: Literal["store", "add", "gate"]  # when gated, gate and up rows alternate
    activation: Activation = "none"


@dataclass(frozen=True)
class Variant:
    rows: int
    outputs: int
    depth: int
    warps: int
    stages: int

    def tiles(self, rows: int, outputs: int) -> int:
        return -(-rows // self.rows) * -(-outputs // self.outputs)


ONE_ROW = Variant(rows=16, outputs=64, depth=128, warps=4, stages=4)  # 16 cost no more than 1
FEW_ROWS = Variant(rows=64, outputs=64, depth=64, warps=4, stages=5)
MANY_ROWS = Variant(rows=128, outputs=128, depth=64, warps=8, stages=3)


class Products:
    """Owns the scratch memory of split products, which stays in place for CUDA graphs."""

    def __init__(self, device: torch.device) -> None:
        tile_floats = FEW_ROWS.rows * FEW_ROWS.outputs
        self._partials = torch.empty(_MOST_SPLIT_TILES * _SEGMENTS * tile_floats, device=device)
        self._arrivals = torch.zeros(_MOST_SPLIT_TILES, dtype=torch.int32, device=device)

    def launch(
        self,
        x: Tensor,
        weights: Matrix,
        epilogue: Epilogue,
        out: Tensor,
        members: Tensor | None = None,
    ) -> Launch:
        """With `members`, from `experts.list_members`, one launch serves every expert."""
        rows = len(x) if members is None else members.shape[1] - 1
        outputs, depth = weights.data.shape[-2], x.shape[1]
        segment = max(2, triton.cdiv(depth, _SEGMENTS * _SEGMENT_UNIT)) * _SEGMENT_UNIT
        segments = triton.cdiv(depth, segment)
        variant = ONE_ROW if rows <= ONE_ROW.rows else FEW_ROWS
        is_small = variant.tiles(rows, outputs) <= _MOST_SPLIT_TILES
        if rows > FEW_ROWS.rows and not is_small:  # large tiles, once there are enough of them
            variant = MANY_ROWS
        tiles, split = variant.tiles(rows, outputs), is_small and segments > 1 and members is None
        return Launch(
            _product,
            (tiles, segments if split else 1, 1 if members is None else len(members)),
            (
                x,
                weights.data,
                scales_of(weights),
                weights.bias,
                members,
                out,
                self._partials,
                self._arrivals,
                rows,
                x.stride(0),
                out.stride(0),
            ),
            {
                "OUTPUTS": outputs,
                "DEPTH": depth,
                **scheme_of(weights),
                "SEGMENT": segment,
                "SPLIT": split,
                "ADD": epilogue.mode == "add",
                "GATED": epilogue.mode == "gate",
                "ACTIVATION": epilogue.activation,
                "OUTPUTS_PER_INPUT": len(out) // max(len(x), 1),
                "TILE_ROWS": variant.rows,
                "TILE_OUTPUTS": variant.outputs,
                "TILE_DEPTH": variant.depth,
                "num_warps": variant.warps,
                "num_stages": variant.stages,
            },
        )


@triton.jit(do_not_specialize=["rows"])
def _product(
    x: tl.tensor,
    weights: tl.tensor,
    scales: tl.tensor,
    bias: tl.tensor,
    members: tl.tensor,
    out: tl.tensor,
    partials: tl.tensor,
    arrivals: tl.tensor,
    rows: tl.tensor,
    x_stride: tl.tensor,
    out_stride: tl.tensor,
    OUTPUTS: tl.constexpr,
    DEPTH: tl.constexpr,
    ENCODING: tl.constexpr,
    GROUP: tl.constexpr,
    SEGMENT: tl.constexpr,
    SPLIT: tl.constexpr,
    ADD: tl.constexpr,
    GATED: tl.constexpr,
    ACTIVATION: tl.constexpr,
    OUTPUTS_PER_INPUT: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_OUTPUTS: tl.constexpr,
    TILE_DEPTH: tl.constexpr,
) -> None:
    SEGMENTS: tl.constexpr = (DEPTH + SEGMENT - 1) // SEGMENT
    OUTPUT_TILES: tl.constexpr = (OUTPUTS + TILE_OUTPUTS - 1) // TILE_OUTPUTS
    tile = tl.program_id(0)
    # Neighbouring programs share both inputs and weights in L2.
    row_tile, output_tile = tl.swizzle2d(
        tile // OUTPUT_TILES, tile % OUTPUT_TILES, tl.cdiv(rows, TILE_ROWS), OUTPUT_TILES, 8
    )
    row = row_tile * TILE_ROWS + tl.arange(0, TILE_ROWS)
    output = output_tile * TILE_OUTPUTS + tl.arange(0, TILE_OUTPUTS)
    weight_row = tl.minimum(output, OUTPUTS - 1).to(tl.int64)
    if members is None:
        is_row = row < rows
    else:
        expert = tl.program_id(2).to(tl.int64)
        listing = members + expert * (1 + rows)
        if row_tile * TILE_ROWS >= tl.load(listing):
            return
        is_row = row < tl.load(listing)
        row = tl.load(listing + 1 + row, is_row, 0)
        weight_row += expert * OUTPUTS
    x_rows = x + (row // OUTPUTS_PER_INPUT).to(tl.int64) * x_stride

    sums = tl.zeros((TILE_OUTPUTS, TILE_ROWS), tl.float32)
    if SPLIT:
        mine = tl.program_id(1)
        partial = _sum_segment(
            x_rows, is_row, weights, scales, weight_row, mine * SEGMENT,
            DEPTH, ENCODING, GROUP, SEGMENT, TILE_DEPTH,
        )  # fmt: skip
        AREA: tl.constexpr = TILE_ROWS * TILE_OUTPUTS
        places = (
            tl.arange(0, TILE_OUTPUTS)[:, None] + tl.arange(0, TILE_ROWS)[None, :] * TILE_OUTPUTS
        )
        trays = partials + tile * SEGMENTS * AREA + places
        tl.store(trays + mine * AREA, partial, is_row[None, :])
        tl.debug_barrier()  # every thread's part is stored before one thread says so
        if tl.atomic_add(arrivals + tile, 1, sem="acq_rel") != SEGMENTS - 1:
            return
        tl.store(arrivals + tile, 0)  # the last to arrive adds up, and resets the count
        for segment in tl.static_range(SEGMENTS):
            sums += tl.load(trays + segment * AREA, is_row[None, :], 0.0, cache_modifier=".cg")
    else:
        for start in range(0, DEPTH, SEGMENT):
            sums += _sum_segment(
                x_rows, is_row, weights, scales, weight_row, start,
                DEPTH, ENCODING, GROUP, SEGMENT, TILE_DEPTH,
            )  # fmt: skip

    values = tl.trans(sums)
    if GATED:
        gate, up = tl.split(tl.reshape(values, (TILE_ROWS, TILE_OUTPUTS // 2, 2)))
        values = activate(gate, ACTIVATION) * up
    else:
        if bias is not None:
            values += tl.load(bias + output, output < OUTPUTS, 0.0)[None, :]
        values = activate(values, ACTIVATION)
    WIDTH: tl.constexpr = values.shape[1]
    column = output_tile * WIDTH + tl.arange(0, WIDTH)
    targets = out + row.to(tl.int64)[:, None] * out_stride + column[None, :]
    inside = is_row[:, None] & (column < OUTPUTS * WIDTH // TILE_OUTPUTS)[None, :]
    if ADD:
        values += tl.load(targets, inside, 0.0).to(tl.float32)
    tl.store(targets, values.to(out.dtype.element_ty), inside)


@triton.jit
def _sum_segment(
    x_rows: tl.tensor,
    is_row: tl.tensor,
    weights: tl.tensor,
    scales: tl.tensor,
    weight_row: tl.tensor,
    start: tl.tensor,
    DEPTH: tl.constexpr,
    ENCODING: tl.constexpr,
    GROUP: tl.constexpr,
    SEGMENT: tl.constexpr,
    TILE_DEPTH: tl.constexpr,
) -> tl.tensor:
    """Returns [outputs, rows]."""
    sums = tl.zeros((weight_row.shape[0], x_rows.shape[0]), tl.float32)
    for offset in range(0, tl.minimum(SEGMENT, DEPTH - start), TILE_DEPTH):
        first = tl.multiple_of(start + offset, TILE_DEPTH)
        k = first + tl.arange(0, TILE_DEPTH)
        if scales is not None:
            tile = dequantised(
                weights, scales, weight_row, first, DEPTH, TILE_DEPTH, ENCODING, GROUP
            ).to(x_rows.dtype.element_ty)
        elif DEPTH % TILE_DEPTH == 0:
            tile = tl.load(weights + weight_row[:, None] * DEPTH + k[None, :])
        else:
            tile = tl.load(
                weights + weight_row[:, None] * DEPTH + k[None, :], (k < DEPTH)[None, :], 0.0
            )
        if DEPTH % TILE_DEPTH == 0:
            inputs = tl.load(x_rows[None, :] + k[:, None], is_row[None, :], 0.0)
        else:
            inputs = tl.load(
                x_rows[None, :] + k[:, None], is_row[None, :] & (k < DEPTH)[:, None], 0.0
            )
        sums = tl.dot(tile, inputs, sums)
    return sums
