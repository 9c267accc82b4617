"""Reads and writes one layer's cache.

It is made of planes, `[blocks, KEY_VALUES, 2]`: a block's keys for one head, and then its values.
A plane is `[BLOCK_TOKENS, SIZE]`, followed in an 8-bit cache by a float32 scale for each token.
Either part of a latent cache has one plane in a block.
"""

import triton
import triton.language as tl

from lockstep.kernels.cuda.primitives import widen_fp8
from lockstep.kernels.layout import BLOCK_TOKENS, SCALE_BYTES

_BLOCK_TOKENS = tl.constexpr(BLOCK_TOKENS)
_SCALE_BYTES = tl.constexpr(SCALE_BYTES)
_ROUNDER = tl.constexpr(1.5 * 2**23)  # adding it leaves the nearest integer in the low bits


@triton.jit
def read_heads(
    cache: tl.tensor,
    plane: tl.tensor,
    position: tl.tensor,
    is_written: tl.tensor,
    like: tl.tensor,
    SIZE: tl.constexpr,
) -> tl.tensor:
    """A row of the type and width of `like` for each of `[rows, 1]` places, or else zeros."""
    element = tl.arange(0, like.shape[1])[None, :]
    entries = _entries(cache, plane, position, SIZE) + element
    heads = tl.load(entries, is_written & (element < SIZE), 0)
    if cache.dtype.element_ty == tl.uint8:
        heads = widen_fp8(heads)
    if cache.dtype.element_ty.is_int():
        heads = heads.to(tl.float32) * tl.load(_scales(cache, plane, position, SIZE), is_written, 0)
    return heads.to(like.dtype)


@triton.jit
def write_heads(
    cache: tl.tensor,
    plane: tl.tensor,
    position: tl.tensor,
    is_wanted: tl.tensor,
    first: tl.tensor,
    second: tl.tensor,
    SIZE: tl.constexpr,
) -> None:
    """Store keys or values. Each head comes as two halves, padded with zeros."""
    if cache.dtype.element_ty.is_int():
        IS_FP8: tl.constexpr = cache.dtype.element_ty == tl.uint8
        peak = tl.max(tl.maximum(_magnitude_bits(first), _magnitude_bits(second)), 1)[:, None]
        peak = peak.to(tl.float32, bitcast=True)
        scale = tl.div_rn(tl.where(peak < 1e-30, 1e-30, peak), 448.0 if IS_FP8 else 127.0)
        tl.store(_scales(cache, plane, position, SIZE), scale, is_wanted)
        first, second = _codes(first, scale, IS_FP8), _codes(second, scale, IS_FP8)
    element = tl.arange(0, first.shape[1])[None, :]
    entries = _entries(cache, plane, position, SIZE) + element
    tl.store(entries, first, is_wanted & (element < SIZE // 2))
    tl.store(entries + SIZE // 2, second, is_wanted & (element < SIZE // 2))


@triton.jit
def _entries(
    cache: tl.tensor, plane: tl.tensor, position: tl.tensor, SIZE: tl.constexpr
) -> tl.tensor:
    WIDTH: tl.constexpr = SIZE + _SCALE_BYTES if cache.dtype.element_ty.is_int() else SIZE
    return cache + plane * (_BLOCK_TOKENS * WIDTH) + position % _BLOCK_TOKENS * SIZE


@triton.jit
def _scales(
    cache: tl.tensor, plane: tl.tensor, position: tl.tensor, SIZE: tl.constexpr
) -> tl.tensor:
    PLANE_FLOATS: tl.constexpr = _BLOCK_TOKENS * (SIZE + _SCALE_BYTES) // _SCALE_BYTES
    floats = cache.to(tl.pointer_type(tl.float32))
    return floats + (plane + 1) * PLANE_FLOATS - _BLOCK_TOKENS + position % _BLOCK_TOKENS


@triton.jit
def _magnitude_bits(values: tl.tensor) -> tl.tensor:
    """They are in the order of the magnitudes, and a NaN's are above all: it is not lost."""
    return values.to(tl.float32).to(tl.int32, bitcast=True) & 0x7FFFFFFF


@triton.jit
def _codes(values: tl.tensor, scale: tl.tensor, IS_FP8: tl.constexpr) -> tl.tensor:
    """Rounded to nearest, ties to even."""
    scaled = tl.div_rn(values.to(tl.float32), scale)
    if IS_FP8:
        rebiased = _magnitude_bits(scaled) - (120 << 23)
        normal = (rebiased + 0x7FFFF + (rebiased >> 20 & 1)) >> 20
        subnormal = (tl.abs(scaled) * 512 + _ROUNDER).to(tl.int32, bitcast=True) & 15
        codes = tl.where(tl.abs(scaled) < 1 / 64, subnormal, normal) | tl.where(scaled < 0, 128, 0)
        codes = codes.to(tl.uint8)
    else:
        codes = (scaled + _ROUNDER).to(tl.int32, bitcast=True).to(tl.int8)
    return codes
