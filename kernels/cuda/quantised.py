"""Turns a tile of codes into weights, in registers, for the kernel that uses them."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from lockstep.kernels.operands import Matrix
from lockstep.kernels.quantised import ZERO_MASK, ZERO_STEP

_ZERO_MASK = tl.constexpr(ZERO_MASK)
_ZERO_STEP = tl.constexpr(ZERO_STEP)


def inputs_of(weights: Matrix) -> int:
    return weights.scaling.inputs if weights.scaling else weights.data.shape[-1]


def scales_of(weights: Matrix) -> Tensor | None:
    return weights.scaling.scales if weights.scaling else None


def scheme_of(weights: Matrix) -> dict[str, Any]:
    scheme = weights.scaling.scheme if weights.scaling else None
    return {"ENCODING": scheme and scheme.encoding, "GROUP": scheme and scheme.group_size}


@triton.jit
def dequantised(
    codes: tl.tensor,
    scales: tl.tensor,
    row: tl.tensor,
    start: tl.tensor,
    row_bytes: tl.tensor,
    TILE_DEPTH: tl.constexpr,
    EVEN_DEPTH: tl.constexpr,
    ENCODING: tl.constexpr,
    GROUP: tl.constexpr,
) -> tl.tensor:
    """`[rows, TILE_DEPTH]` float32, from input `start` on. Past the last input they are finite."""
    IN_BYTE: tl.constexpr = 2 if ENCODING == "int4" else 1
    TILE_BYTES: tl.constexpr = TILE_DEPTH // IN_BYTE
    RUN: tl.constexpr = GROUP if GROUP < TILE_DEPTH else TILE_DEPTH  # inputs with one scale
    groups = row_bytes // (GROUP // IN_BYTE)
    byte = tl.multiple_of(start // IN_BYTE, TILE_BYTES) + tl.arange(0, TILE_BYTES)[None, :]
    group = start // GROUP + tl.arange(0, TILE_DEPTH // RUN)[None, :]
    if EVEN_DEPTH:
        stored = tl.load(codes + row[:, None] * row_bytes + byte)
        words = tl.load(scales + row[:, None] * groups + group)
    else:
        stored = tl.load(codes + row[:, None] * row_bytes + byte, byte < row_bytes, 0)
        words = tl.load(scales + row[:, None] * groups + group, group < groups, 0)

    if ENCODING == "fp8":
        # sm_80 has no E4M3. Its exponent and fraction, moved into a half, read as it over 256.
        halves = (stored.to(tl.int8, bitcast=True).to(tl.int16) << 7) & ~0x4000
        values = halves.to(tl.float16, bitcast=True).to(tl.float32) * 256
    else:
        if ENCODING == "int4":
            stored = tl.interleave(stored & 15, stored >> 4)
        # As the fraction of 2^23, a code needs none of the GPU's slow conversions.
        values = (stored.to(tl.int32) | 0x4B000000).to(tl.float32, bitcast=True) - 0x800000
    values = tl.reshape(values, (row.shape[0], TILE_DEPTH // RUN, RUN))
    if ENCODING != "fp8":
        values -= ((words & _ZERO_MASK).to(tl.float32) * _ZERO_STEP)[:, :, None]
        words -= words & _ZERO_MASK
    weights = values * words.to(tl.float32, bitcast=True)[:, :, None]
    return tl.reshape(weights, (row.shape[0], TILE_DEPTH))
