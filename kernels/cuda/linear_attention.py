"""Mamba-2 and the gated delta rule, and the convolution before them, one token after another.

A program takes one sequence and some channels, and keeps their state in registers throughout.
"""

import triton
import triton.language as tl
from torch import Tensor

from lockstep.kernels.cuda.activation import activate
from lockstep.kernels.cuda.launch import Launch
from lockstep.kernels.layout import CONV_TAPS
from lockstep.kernels.operands import Batch, Recurrence

_CONV_CHANNELS = 128
_STATE_ELEMENTS = 2048  # in a program: 16 registers for each thread
_PLACES = ["starts", "positions", "sources", "targets"]


def causal_conv(
    x: Tensor, taps: Tensor, bias: Tensor, batch: Batch, state: Tensor, out: Tensor
) -> Launch:
    assert batch.starts is not None
    assert len(taps) == CONV_TAPS == 4
    return Launch(
        _causal_conv,
        (len(batch.starts) - 1, triton.cdiv(x.shape[1], _CONV_CHANNELS)),
        (x, x.stride(0), taps, bias, *_places(batch), state, out, out.stride(0)),
        {"WIDTH": x.shape[1], "TILE": _CONV_CHANNELS, "num_warps": 2},
    )


def linear_attention(
    qkv: Tensor, gates: Tensor, recurrence: Recurrence, batch: Batch, state: Tensor, out: Tensor
) -> Launch:
    assert batch.starts is not None
    heads = recurrence.heads
    padded = triton.next_power_of_2(heads.key_size)
    tile = min(triton.next_power_of_2(heads.value_size), max(1, _STATE_ELEMENTS // padded))
    return Launch(
        _linear_attention,
        (len(batch.starts) - 1, heads.values, triton.cdiv(heads.value_size, tile)),
        (
            *(qkv, qkv.stride(0), gates, gates.stride(0)),
            *(recurrence.decay_rate, recurrence.step_bias, recurrence.skip),
            *(*_places(batch), state, out, out.stride(0)),
            *(heads.keys, heads.values, heads.group_offset),
        ),
        {
            "KEY_SIZE": heads.key_size,
            "VALUE_SIZE": heads.value_size,
            "GROUP_SIZE": heads.group_size,
            "QUERY_SCALE": heads.key_size**-0.5,
            "PADDED": padded,
            "TILE": tile,
        },
    )


def _places(batch: Batch) -> tuple[Tensor | None, ...]:
    return batch.starts, batch.positions, batch.state_sources, batch.state_targets


@triton.jit(do_not_specialize_on_alignment=_PLACES)
def _causal_conv(
    x: tl.tensor,
    x_stride: tl.tensor,
    taps: tl.tensor,
    bias: tl.tensor,
    starts: tl.tensor,
    positions: tl.tensor,
    sources: tl.tensor,
    targets: tl.tensor,
    state: tl.tensor,
    out: tl.tensor,
    out_stride: tl.tensor,
    WIDTH: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    start = tl.load(starts + tl.program_id(0)).to(tl.int64)
    end = tl.load(starts + tl.program_id(0) + 1).to(tl.int64)
    if start == end:
        return
    column = tl.program_id(1) * TILE + tl.arange(0, TILE)
    inside = column < WIDTH
    tap0, tap1, tap2 = _three_rows(taps + column, inside, WIDTH)
    tap3, shift = tl.load(taps + 3 * WIDTH + column, inside), tl.load(bias + column, inside)
    source = state + tl.load(sources + start).to(tl.int64) * 3 * WIDTH + column
    x0, x1, x2 = _three_rows(
        source, column < tl.where(tl.load(positions + start) > 0, WIDTH, 0), WIDTH
    )
    for token in tl.range(start, end, num_stages=4):
        x3 = tl.load(x + token * x_stride + column, inside, 0.0).to(tl.float32)
        result = activate(shift + tap0 * x0 + tap1 * x1 + tap2 * x2 + tap3 * x3, "silu")
        tl.store(out + token * out_stride + column, result.to(out.dtype.element_ty), inside)
        x0, x1, x2 = x1, x2, x3
        block = tl.load(targets + token).to(tl.int64)
        if block >= 0:
            target = state + block * 3 * WIDTH + column
            tl.store(target, x0, inside)
            tl.store(target + WIDTH, x1, inside)
            tl.store(target + 2 * WIDTH, x2, inside)


@triton.jit
def _three_rows(
    first: tl.tensor, inside: tl.tensor, WIDTH: tl.constexpr
) -> "tuple[tl.tensor, tl.tensor, tl.tensor]":
    second, third = first + WIDTH, first + 2 * WIDTH
    return tl.load(first, inside, 0.0), tl.load(second, inside, 0.0), tl.load(third, inside, 0.0)


# Nothing that a rank's share of the heads decides may pick the binary, and so the order of a sum.
@triton.jit(
    do_not_specialize=["qkv_stride", "gates_stride", "out_stride", "keys", "values", "offset"],
    do_not_specialize_on_alignment=[*_PLACES, "qkv", "gates", "out"],
)
def _linear_attention(
    qkv: tl.tensor,
    qkv_stride: tl.tensor,
    gates: tl.tensor,
    gates_stride: tl.tensor,
    decay_rates: tl.tensor,
    step_biases: tl.tensor,
    skips: tl.tensor,
    starts: tl.tensor,
    positions: tl.tensor,
    sources: tl.tensor,
    targets: tl.tensor,
    state: tl.tensor,  # [blocks, values, VALUE_SIZE, KEY_SIZE], so that a sum stays within a warp
    out: tl.tensor,
    out_stride: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    offset: tl.tensor,
    KEY_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    QUERY_SCALE: tl.constexpr,
    PADDED: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    start = tl.load(starts + tl.program_id(0)).to(tl.int64)
    end = tl.load(starts + tl.program_id(0) + 1).to(tl.int64)
    if start == end:
        return
    head, element = tl.program_id(1), tl.arange(0, PADDED)
    channel = tl.program_id(2) * TILE + tl.arange(0, TILE)
    is_element, is_channel = element < KEY_SIZE, channel < VALUE_SIZE
    column, inside = head * VALUE_SIZE + channel, is_channel[:, None] & is_element[None, :]
    query_column = (head + offset) // GROUP_SIZE * KEY_SIZE + element
    places, block_size = (
        state + column[:, None] * KEY_SIZE + element,
        values * VALUE_SIZE * KEY_SIZE,
    )
    decay_rate, step_bias = tl.load(decay_rates + head), tl.load(step_biases + head)

    source = places + tl.load(sources + start).to(tl.int64) * block_size
    is_known = element < tl.where(tl.load(positions + start) > 0, KEY_SIZE, 0)
    memory = tl.load(source, inside & is_known[None, :], 0.0)
    for token in range(start, end):
        row, gate = qkv + token * qkv_stride, gates + token * gates_stride + head
        q = tl.load(row + query_column, is_element, 0.0).to(tl.float32)
        k = tl.load(row + keys * KEY_SIZE + query_column, is_element, 0.0).to(tl.float32)
        v = tl.load(row + 2 * keys * KEY_SIZE + column, is_channel, 0.0).to(tl.float32)
        step = tl.load(gate).to(tl.float32) + step_bias
        step = tl.maximum(step, 0.0) + tl.log(1 + tl.exp(-tl.abs(step)))
        memory *= tl.exp(-decay_rate * step)
        if skips is None:
            q *= tl.rsqrt(tl.sum(q * q) + 1e-6) * QUERY_SCALE
            k *= tl.rsqrt(tl.sum(k * k) + 1e-6)
            rate = tl.sigmoid(tl.load(gate + values).to(tl.float32))
            memory += (rate * (v - tl.sum(memory * k[None, :], 1)))[:, None] * k[None, :]
            result = tl.sum(memory * q[None, :], 1)
        else:
            memory += (step * v)[:, None] * k[None, :]
            result = tl.sum(memory * q[None, :], 1) + tl.load(skips + head) * v
        tl.store(out + token * out_stride + column, result.to(out.dtype.element_ty), is_channel)
        block = tl.load(targets + token).to(tl.int64)
        if block >= 0:
            tl.debug_barrier()  # a small state is read by more threads than write it
            tl.store(places + block * block_size, memory, inside)
