"""Operations that take one token at a time: embedding, normalisation and the MLP's gate."""

import triton
import triton.language as tl
from torch import Tensor

from lockstep.kernels.cuda.activation import activate
from lockstep.kernels.cuda.launch import Launch
from lockstep.kernels.cuda.quantised import dequantised, scales_of, scheme_of
from lockstep.kernels.interface import Matrix, Norm
from lockstep.kernels.layout import Activation

_TILE = 1024


def embed(tokens: Tensor, table: Matrix, first_token: int, out: Tensor, scale: float) -> Launch:
    rows, width = out.shape
    return Launch(
        _embed,
        (rows, triton.cdiv(width, _TILE)),
        (
            tokens,
            table.data,
            scales_of(table),
            out,
            scale,
            first_token,
            table.outputs,
            out.stride(0),
        ),
        {"WIDTH": width, "TILE": _TILE} | scheme_of(table),
    )


def norm(x: Tensor, weights: Norm, out: Tensor, addend: Tensor | None) -> Launch:
    """The width alone picks the number of warps, and so the order of the sum."""
    rows, width = x.shape
    padded = triton.next_power_of_2(width)
    addend_stride = 0 if addend is None else addend.stride(0)
    return Launch(
        _norm,
        (rows,),
        (
            x,
            addend,
            weights.gain,
            weights.shift,
            out,
            weights.epsilon,
            x.stride(0),
            addend_stride,
            out.stride(0),
        ),
        {"WIDTH": width, "PADDED": padded, "num_warps": min(16, max(1, padded // 512))},
    )


def gate(pairs: Tensor, out: Tensor, activation: Activation) -> Launch:
    """`pairs` alternates gate and up columns."""
    rows, width = out.shape
    return Launch(
        _gate,
        (rows, triton.cdiv(width, _TILE)),
        (pairs, out, out.stride(0)),
        {"WIDTH": width, "TILE": _TILE, "ACTIVATION": activation},
    )


@triton.jit(do_not_specialize=["first_token", "token_count"])
def _embed(
    tokens: tl.tensor,
    table: tl.tensor,
    scales: tl.tensor,
    out: tl.tensor,
    scale: tl.tensor,
    first_token: tl.tensor,
    token_count: tl.tensor,
    out_stride: tl.tensor,
    WIDTH: tl.constexpr,
    TILE: tl.constexpr,
    ENCODING: tl.constexpr,
    GROUP: tl.constexpr,
) -> None:
    row, start = tl.program_id(0).to(tl.int64), tl.program_id(1) * TILE
    column = start + tl.arange(0, TILE)[None, :]
    entry = tl.load(tokens + row).to(tl.int64) - first_token
    values = tl.zeros((1, TILE), tl.float32)
    if (entry >= 0) & (entry < token_count):
        if scales is None:
            values = tl.load(table + entry * WIDTH + column, column < WIDTH, 0.0).to(tl.float32)
        else:
            entries = entry + tl.zeros((1,), tl.int64)
            values = dequantised(table, scales, entries, start, WIDTH, TILE, ENCODING, GROUP)
    targets = out + row * out_stride + column
    tl.store(targets, (values * scale).to(out.dtype.element_ty), column < WIDTH)


@triton.jit
def _norm(
    x: tl.tensor,
    addend: tl.tensor,
    gain: tl.tensor,
    shift: tl.tensor,
    out: tl.tensor,
    epsilon: tl.tensor,
    x_stride: tl.tensor,
    addend_stride: tl.tensor,
    out_stride: tl.tensor,
    WIDTH: tl.constexpr,
    PADDED: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    column = tl.arange(0, PADDED)
    inside = column < WIDTH
    stored = tl.load(x + row * x_stride + column, inside, 0.0)
    if addend is not None:
        extra = tl.load(addend + row * addend_stride + column, inside, 0.0)
        stored = (stored.to(tl.float32) + extra.to(tl.float32)).to(stored.dtype)
        tl.store(x + row * x_stride + column, stored, inside)
    values = stored.to(tl.float32)
    if shift is not None:
        values = tl.where(inside, values - tl.sum(values) / WIDTH, 0.0)
    scale = tl.rsqrt(tl.sum(values * values) / WIDTH + epsilon)
    normed = values * scale * tl.load(gain + column, inside, 0.0)
    if shift is not None:
        normed += tl.load(shift + column, inside, 0.0)
    tl.store(out + row * out_stride + column, normed.to(out.dtype.element_ty), inside)


@triton.jit
def _gate(
    pairs: tl.tensor,
    out: tl.tensor,
    out_stride: tl.tensor,
    WIDTH: tl.constexpr,
    TILE: tl.constexpr,
    ACTIVATION: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    source = tl.program_id(1) * 2 * TILE + tl.arange(0, 2 * TILE)
    loaded = tl.load(pairs + row * 2 * WIDTH + source, source < 2 * WIDTH, 0.0).to(tl.float32)
    gate, up = tl.split(tl.reshape(loaded, (TILE, 2)))
    column = tl.program_id(1) * TILE + tl.arange(0, TILE)
    gated = activate(gate, ACTIVATION) * up
    tl.store(out + row * out_stride + column, gated.to(out.dtype.element_ty), column < WIDTH)
