"""Turns a tile of codes into weights, in registers, for the kernel that uses them."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from lockstep.kernels.cuda.primitives import widen_fp8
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
    IN_BYTE: tl.constexpr = 1 if ENCODING == "int8" or ENCODING == "fp8" else 2
    TILE_BYTES: tl.constexpr = TILE_DEPTH // IN_BYTE
    RUN: tl.constexpr = GROUP if GROUP < TILE_DEPTH else TILE_DEPTH  # inputs with one scale
    groups = row_bytes // (GROUP // IN_BYTE)
    byte = tl.multiple_of(start // IN_BYTE, TILE_BYTES) + tl.arange(0, TILE_BYTES)[None, :]
    group = start // GROUP + tl.arange(0, TILE_DEPTH // RUN)[None, :]
    IS_FP4: tl.constexpr = ENCODING == "mxfp4" or ENCODING == "nvfp4"
    if EVEN_DEPTH:
        stored, is_group = tl.load(codes + row[:, None] * row_bytes + byte), True
    else:
        stored = tl.load(codes + row[:, None] * row_bytes + byte, byte < row_bytes, 0)
        is_group = group < groups
    if IN_BYTE == 2:
        stored = tl.interleave(stored & 15, stored >> 4)

    if IS_FP4:
        # Its exponent and fraction, moved into a half, read as it over 2^14.
        nibbles = stored.to(tl.int16)
        halves = (nibbles & 7) << 9 | (nibbles & 8) << 12
        values = halves.to(tl.float16, bitcast=True).to(tl.float32) * 16384
        factors = _fp4_scales(scales, row[:, None], group, is_group, groups, ENCODING)
    else:
        words = tl.load(scales + row[:, None] * groups + group, is_group, 0)
        if ENCODING == "fp8":
            values = widen_fp8(stored)
        else:
            # As the fraction of 2^23, a code needs none of the GPU's slow conversions.
            values = (stored.to(tl.int32) | 0x4B000000).to(tl.float32, bitcast=True) - 0x800000
            zeros, words = (
                (words & _ZERO_MASK).to(tl.float32) * _ZERO_STEP,
                words - (words & _ZERO_MASK),
            )
        factors = words.to(tl.float32, bitcast=True)
    values = tl.reshape(values, (row.shape[0], TILE_DEPTH // RUN, RUN))
    if ENCODING == "int4" or ENCODING == "int8":
        values -= zeros[:, :, None]
    return tl.reshape(values * factors[:, :, None], (row.shape[0], TILE_DEPTH))


@triton.jit
def _fp4_scales(
    scales: tl.tensor,
    row: tl.tensor,
    group: tl.tensor,
    is_group: tl.tensor,
    groups: tl.tensor,
    ENCODING: tl.constexpr,
) -> tl.tensor:
    words = scales + row * (tl.cdiv(groups, 4) + 1)
    stored = tl.load(words + group // 4, is_group, 0) >> group % 4 * 8 & 255
    if ENCODING == "mxfp4":
        of_group = (stored << 23).to(tl.float32, bitcast=True)
    else:
        of_group = widen_fp8(stored.to(tl.uint8))
    return of_group * tl.load(words + tl.cdiv(groups, 4)).to(tl.float32, bitcast=True)
