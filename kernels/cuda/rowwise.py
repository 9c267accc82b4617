"""Operations that take one token at a time: embedding, normalisation, gates and the softcap."""

import math

import triton
import triton.language as tl
from torch import Tensor

from lockstep.kernels.cuda.activation import activate, gated, softcapped
from lockstep.kernels.cuda.launch import Launch
from lockstep.kernels.cuda.primitives import column_offset, share_of, strides_of
from lockstep.kernels.cuda.quantised import dequantised, inputs_of, scales_of, scheme_of
from lockstep.kernels.layout import Activation
from lockstep.kernels.operands import Matrix, Norm

_TILE = 1024


def embed(tokens: Tensor, table: Matrix, first_token: int, out: Tensor, scale: float) -> Launch:
    width = inputs_of(table)
    source = (table.data, table.data.stride(0), scales_of(table), first_token, table.outputs)
    return Launch(
        _embed,
        (len(tokens), triton.cdiv(width, _TILE)),
        (tokens, *source, scale, out, *strides_of(out)),
        {"WIDTH": width, "SHARE": share_of(out), "TILE": _TILE} | scheme_of(table),
    )


def norm(
    x: Tensor, weights: Norm | None, out: Tensor, addend: Tensor | None, scale: float
) -> Launch:
    """The launch of a norm. A group's width alone picks the warps, and so the order of the sum."""
    groups = weights.groups if weights else 1
    rows, width = len(out), out.shape[1] // max(groups, 1)
    padded, unit = triton.next_power_of_2(width), math.gcd(width, 16)
    stride, rank_stride = strides_of(x)
    unit = math.gcd(unit, stride)
    return Launch(
        _norm,
        (rows, groups * bool(width)),
        (
            *(x, stride // unit, rank_stride, addend, 0 if addend is None else addend.stride(0)),
            scale,
            *((weights.gain, weights.shift, weights.epsilon) if weights else (None, None, None)),
            *(out, out.stride(0)),
        ),
        {
            "WIDTH": width,
            "UNIT": unit,
            "SHARE": share_of(x),
            "PADDED": padded,
            "num_warps": min(16, max(1, padded // 512)),
        },
    )


def apply_gate(x: Tensor, gate: Tensor, activation: Activation) -> Launch:
    rows, width = x.shape
    return Launch(
        _apply_gate,
        (rows, triton.cdiv(width, _TILE)),
        (x, x.stride(0), gate, gate.stride(0)),
        {"WIDTH": width, "GATES": gate.shape[1], "TILE": _TILE, "ACTIVATION": activation},
    )


def softcap(x: Tensor, cap: float) -> Launch:
    rows, width = x.shape
    constants = {"WIDTH": width, "TILE": _TILE, "CAP": cap}
    return Launch(_softcap, (rows, triton.cdiv(width, _TILE)), (x, x.stride(0)), constants)


def gate(pairs: Tensor, out: Tensor, activation: Activation) -> Launch:
    """The launch of a gated activation. `pairs` alternates gate and up columns."""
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
    table_stride: tl.tensor,
    scales: tl.tensor,
    first_token: tl.tensor,
    token_count: tl.tensor,
    scale: tl.tensor,
    out: tl.tensor,
    out_stride: tl.tensor,
    out_rank_stride: tl.tensor,
    WIDTH: tl.constexpr,
    SHARE: tl.constexpr,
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
            values = tl.load(table + entry * table_stride + column, column < WIDTH, 0.0)
            values = values.to(tl.float32)
        else:
            entries = entry + tl.zeros((1,), tl.int64)
            values = dequantised(
                table, scales, entries, start, table_stride, TILE, False, ENCODING, GROUP
            )
    targets = out + row * out_stride + column_offset(column, out_rank_stride, SHARE)
    tl.store(targets, (values * scale).to(out.dtype.element_ty), column < WIDTH)


@triton.jit(do_not_specialize=["x_stride"])
def _norm(
    x: tl.tensor,
    x_stride: tl.tensor,  # in UNITs, so that rows seem no better aligned in one layout than another
    x_rank_stride: tl.tensor,
    addend: tl.tensor,
    addend_stride: tl.tensor,
    scale: tl.tensor,
    gain: tl.tensor,
    shift: tl.tensor,
    epsilon: tl.tensor,
    out: tl.tensor,
    out_stride: tl.tensor,
    WIDTH: tl.constexpr,
    UNIT: tl.constexpr,
    SHARE: tl.constexpr,
    PADDED: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * WIDTH + tl.arange(0, PADDED)
    inside = tl.arange(0, PADDED) < WIDTH
    stream = x + row * x_stride * UNIT + column_offset(column, x_rank_stride, SHARE)
    stored = tl.load(stream, inside, 0.0)
    if addend is not None:
        extra = tl.load(addend + row * addend_stride + column, inside, 0.0)
        stored = ((stored.to(tl.float32) + extra.to(tl.float32)) * scale).to(stored.dtype)
        tl.store(stream, stored, inside)
    values = stored.to(tl.float32)
    if shift is not None:
        values = tl.where(inside, values - tl.sum(values, 0) / WIDTH, 0.0)
    if gain is not None:
        values *= tl.rsqrt(tl.sum(values * values, 0) / WIDTH + epsilon)
        values *= tl.load(gain + column, inside, 0.0)
    if shift is not None:
        values += tl.load(shift + column, inside, 0.0)
    tl.store(out + row * out_stride + column, values.to(out.dtype.element_ty), inside)


@triton.jit
def _apply_gate(
    x: tl.tensor,
    x_stride: tl.tensor,
    gate: tl.tensor,
    gate_stride: tl.tensor,
    WIDTH: tl.constexpr,
    GATES: tl.constexpr,
    TILE: tl.constexpr,
    ACTIVATION: tl.constexpr,
) -> None:
    row, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * TILE + tl.arange(0, TILE)
    if GATES == 1:
        gates = tl.load(gate + row * gate_stride)
    else:
        gates = tl.load(gate + row * gate_stride + column, column < WIDTH, 0.0)
    values = tl.load(x + row * x_stride + column, column < WIDTH, 0.0).to(tl.float32)
    values *= activate(gates.to(tl.float32), ACTIVATION)
    tl.store(x + row * x_stride + column, values.to(x.dtype.element_ty), column < WIDTH)


@triton.jit
def _softcap(
    x: tl.tensor, stride: tl.tensor, WIDTH: tl.constexpr, TILE: tl.constexpr, CAP: tl.constexpr
) -> None:
    row, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * TILE + tl.arange(0, TILE)
    values = tl.load(x + row * stride + column, column < WIDTH, 0.0).to(tl.float32)
    tl.store(x + row * stride + column, softcapped(values, CAP), column < WIDTH)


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
    values = gated(gate, up, ACTIVATION)
    tl.store(out + row * out_stride + column, values.to(out.dtype.element_ty), column < WIDTH)
