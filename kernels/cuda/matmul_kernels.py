"""The two matmul kernels. `matmul.py` chooses between them, and says why they agree to the bit."""

import triton
import triton.language as tl

from lockstep.kernels.cuda.activation import activate, gated
from lockstep.kernels.cuda.primitives import (
    await_dot,
    column_offset,
    is_last_to_arrive,
    load_fresh,
    locate,
)
from lockstep.kernels.cuda.quantised import dequantised

MOST_SEGMENTS = 4
_MOST_SEGMENTS = tl.constexpr(MOST_SEGMENTS)


@triton.jit(do_not_specialize=["experts", "rows"])
def matmul(
    x: tl.tensor,
    x_tiles: tl.tensor_descriptor,
    weights: tl.tensor,
    weight_tiles: tl.tensor_descriptor,
    scales: tl.tensor,
    sorted_rows: tl.tensor,
    row_offsets: tl.tensor,
    tile_offsets: tl.tensor,
    partials: tl.tensor,  # [tiles, segments, TILE_ROWS, TILE_OUTPUTS], under split-K
    arrivals: tl.tensor,  # [tiles]
    experts: tl.tensor,
    x_stride: tl.tensor,
    x_rank_stride: tl.tensor,
    weights_stride: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    out_stride: tl.tensor,
    rows: tl.tensor,
    outputs: tl.tensor,
    depth: tl.tensor,
    segment: tl.tensor,
    ENCODING: tl.constexpr,
    GROUP: tl.constexpr,
    ROWS_PER_INPUT: tl.constexpr,
    EVEN_DEPTH: tl.constexpr,
    SHARE: tl.constexpr,
    MODE: tl.constexpr,
    ACTIVATION: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_OUTPUTS: tl.constexpr,
    TILE_DEPTH: tl.constexpr,
) -> None:
    """A program for each tile, or under split-K, for each segment of each tile."""
    tile, output_tiles = tl.program_id(0), tl.cdiv(outputs, TILE_OUTPUTS)
    if sorted_rows is None:
        row_tile, output_tile = _place(tile, tl.cdiv(rows, TILE_ROWS), output_tiles)
        expert, row = 0, row_tile * TILE_ROWS + tl.arange(0, TILE_ROWS)
        is_row = row < rows
    else:
        row_tiles = tl.load(tile_offsets + experts)
        if tile >= row_tiles * output_tiles:
            return
        row_tile, output_tile = _place(tile, row_tiles, output_tiles)
        expert, nth_tile = locate(tile_offsets, experts, row_tile)
        entry = tl.load(row_offsets + expert) + nth_tile * TILE_ROWS + tl.arange(0, TILE_ROWS)
        is_row = entry < tl.load(row_offsets + expert + 1)
        row = tl.load(sorted_rows + entry, is_row, 0)
    first_output = output_tile * TILE_OUTPUTS
    output = tl.minimum(first_output + tl.arange(0, TILE_OUTPUTS), outputs - 1)
    weight_row = (expert * outputs + output).to(tl.int64)
    x_rows = x + (row // ROWS_PER_INPUT).to(tl.int64)[:, None] * x_stride

    start = tl.program_id(1) * segment
    boundary = tl.minimum(start + segment, depth)
    partial = tl.zeros((TILE_OUTPUTS, TILE_ROWS), tl.float32)  # of this segment
    sums = tl.zeros_like(partial)  # of those before it
    # One loop over all segments, since a loop for each would drain the pipeline of loads.
    for first in range(start, depth if partials is None else boundary, TILE_DEPTH):
        first = tl.multiple_of(first, TILE_DEPTH)
        k = first + tl.arange(0, TILE_DEPTH)[None, :]
        is_input = True if EVEN_DEPTH else k < depth
        if scales is not None:
            left = dequantised(
                weights, scales, weight_row, first, weights_stride,
                TILE_DEPTH, EVEN_DEPTH, ENCODING, GROUP,
            ).to(x.dtype.element_ty)  # fmt: skip
        elif weight_tiles is not None:
            left = weight_tiles.load([expert * outputs + first_output, first])
        else:
            left = tl.load(weights + weight_row[:, None] * weights_stride + k, is_input, 0.0)
        if x_tiles is not None:
            right = _load_inputs(x_tiles, row_tile * TILE_ROWS, first, rows, SHARE)
        else:
            inputs = x_rows + column_offset(k, x_rank_stride, SHARE)
            right = tl.load(inputs, is_row[:, None] & is_input, 0.0)
        partial = tl.dot(left, tl.trans(right), partial)
        if scales is not None:
            partial = await_dot(partial)
        if partials is None and first + TILE_DEPTH >= boundary:
            sums, partial = sums + partial, tl.zeros_like(partial)
            boundary = tl.minimum(boundary + segment, depth)

    if partials is not None:
        AREA: tl.constexpr = TILE_ROWS * TILE_OUTPUTS
        segments = tl.num_programs(1)
        places = tl.arange(0, TILE_OUTPUTS)[:, None] + tl.arange(0, TILE_ROWS) * TILE_OUTPUTS
        targets = partials + tile * segments * AREA + places
        tl.store(targets + tl.program_id(1) * AREA, partial, is_row[None, :])
        if not is_last_to_arrive(arrivals + tile, segments):
            return
        for each in tl.static_range(_MOST_SEGMENTS):
            is_stored = tl.where(is_row, each, segments) < segments
            sums += load_fresh(targets + each * AREA, is_stored[None, :], 0.0)
    if bias is not None:
        bias += expert * outputs
    finish(sums, bias, out, out_stride, row, is_row, first_output, outputs, MODE, ACTIVATION)


@triton.jit(do_not_specialize=["rows"])
def persistent_matmul(
    x_tiles: tl.tensor_descriptor,
    weight_tiles: tl.tensor_descriptor,
    bias: tl.tensor,
    out: tl.tensor,
    out_stride: tl.tensor,
    rows: tl.tensor,
    outputs: tl.tensor,
    depth: tl.tensor,
    segment: tl.tensor,
    SHARE: tl.constexpr,
    MODE: tl.constexpr,
    ACTIVATION: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_OUTPUTS: tl.constexpr,
    TILE_DEPTH: tl.constexpr,
) -> None:
    """A program for each multiprocessor, whose loads run on into its next tile as it stores one.

    The form of these loops matters. Were `partial` set or read anywhere but at the end of a
    segment, the assembler would wait after every `wgmma`; were `sums` stored after the inner loop,
    the compiler would transpose every segment's.
    """
    row_tiles, output_tiles = tl.cdiv(rows, TILE_ROWS), tl.cdiv(outputs, TILE_OUTPUTS)
    programs = tl.num_programs(0)
    partial = tl.zeros((TILE_OUTPUTS, TILE_ROWS), tl.float32)  # of this segment
    sums = tl.zeros_like(partial)  # of those before it
    summed_tile = tl.program_id(0)  # counted apart from `tile`, which the loads take ahead
    for tile in tl.range(tl.program_id(0), row_tiles * output_tiles, programs, flatten=True):
        row_tile, output_tile = _place(tile, row_tiles, output_tiles)
        boundary = tl.minimum(segment, depth)
        for first in range(0, depth, TILE_DEPTH):
            left = weight_tiles.load([output_tile * TILE_OUTPUTS, first])
            right = _load_inputs(x_tiles, row_tile * TILE_ROWS, first, rows, SHARE)
            partial = tl.dot(left, tl.trans(right), partial)
            if first + TILE_DEPTH >= boundary:
                sums, partial = sums + partial, tl.zeros_like(partial)
                if boundary == depth:
                    summed_rows, summed_outputs = _place(summed_tile, row_tiles, output_tiles)
                    row = summed_rows * TILE_ROWS + tl.arange(0, TILE_ROWS)
                    finish(
                        sums, bias, out, out_stride, row, row < rows,
                        summed_outputs * TILE_OUTPUTS, outputs, MODE, ACTIVATION,
                    )  # fmt: skip
                    sums, summed_tile = tl.zeros_like(partial), summed_tile + programs
                boundary = tl.minimum(boundary + segment, depth)


@triton.jit
def _place(
    tile: tl.tensor, row_tiles: tl.tensor, output_tiles: tl.tensor
) -> "tuple[tl.tensor, tl.tensor]":
    """A tile's row and column, in an order by which neighbours share inputs and weights in L2."""
    return tl.swizzle2d(tile // output_tiles, tile % output_tiles, row_tiles, output_tiles, 8)  # type: ignore[no-any-return]


@triton.jit
def _load_inputs(
    x_tiles: tl.tensor_descriptor,
    first_row: tl.tensor,
    first: tl.tensor,
    rows: tl.tensor,
    SHARE: tl.constexpr,
) -> tl.tensor:
    if SHARE is not None:  # each rank's part lies below the one before
        first_row, first = first // SHARE * rows + first_row, first % SHARE
    return x_tiles.load([first_row, first])


@triton.jit
def finish(
    sums: tl.tensor,  # [outputs, rows]
    bias: tl.tensor,
    out: tl.tensor,
    out_stride: tl.tensor,
    row: tl.tensor,
    is_row: tl.tensor,
    first_output: tl.tensor,
    outputs: tl.tensor,
    MODE: tl.constexpr,
    ACTIVATION: tl.constexpr,
) -> None:
    """The epilogue: bias and activation, or the gate, and then the store or the residual add."""
    values = tl.trans(sums)
    if MODE == "gate":
        gate, up = tl.split(tl.reshape(values, (values.shape[0], values.shape[1] // 2, 2)))
        first_output, outputs = first_output // 2, outputs // 2
        column = first_output + tl.arange(0, gate.shape[1])[None, :]
        if bias is not None:
            gate += tl.load(bias + column, column < outputs, 0.0)
            up += tl.load(bias + outputs + column, column < outputs, 0.0)
        values = gated(gate, up, ACTIVATION)
    else:
        column = first_output + tl.arange(0, values.shape[1])[None, :]
        if bias is not None:
            values += tl.load(bias + column, column < outputs, 0.0)
        values = activate(values, ACTIVATION)
    targets = out + row.to(tl.int64)[:, None] * out_stride + column
    inside = is_row[:, None] & (column < outputs)
    if MODE == "add":
        values += tl.load(targets, inside, 0.0).to(tl.float32)
    tl.store(targets, values.to(out.dtype.element_ty), inside)
