"""Rotates queries in place, and writes rotated keys and their values to the cache."""

import triton
import triton.language as tl
from torch import Tensor

from lockstep.kernels.cuda.cache import write_heads
from lockstep.kernels.cuda.launch import Launch
from lockstep.kernels.layout import BLOCK_TOKENS, Heads
from lockstep.kernels.operands import Batch, Norm

_HEADS_IN_TILE = 16


def rope_and_cache(
    qkv: Tensor, rotations: Tensor, heads: Heads, batch: Batch, cache: Tensor, norm: Norm | None
) -> Launch:
    assert qkv.is_contiguous()
    tables = batch.block_tables
    return Launch(
        _rope_and_cache,
        (len(qkv), triton.cdiv(heads.queries + 2 * heads.key_values, _HEADS_IN_TILE)),
        (
            qkv,
            rotations,
            norm and norm.gain,
            norm and norm.epsilon,
            batch.slots,
            batch.positions,
            tables,
            cache,
            tables.stride(0),
        ),
        {
            "QUERIES": heads.queries,
            "KEY_VALUES": heads.key_values,
            "SIZE": heads.size,
            "PADDED_HALF": triton.next_power_of_2(heads.size // 2),
            "TILE": _HEADS_IN_TILE,
            "BLOCK_TOKENS": BLOCK_TOKENS,
        },
    )


@triton.jit(do_not_specialize_on_alignment=["slots", "positions"])
def _rope_and_cache(
    qkv: tl.tensor,
    rotations: tl.tensor,
    gains: tl.tensor,
    epsilon: tl.tensor,
    slots: tl.tensor,
    positions: tl.tensor,
    block_tables: tl.tensor,
    cache: tl.tensor,
    table_stride: tl.tensor,
    QUERIES: tl.constexpr,
    KEY_VALUES: tl.constexpr,
    SIZE: tl.constexpr,
    PADDED_HALF: tl.constexpr,
    TILE: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr,
) -> None:
    HALF: tl.constexpr = SIZE // 2
    token = tl.program_id(0).to(tl.int64)
    head = (tl.program_id(1) * TILE + tl.arange(0, TILE))[:, None]
    element = tl.arange(0, PADDED_HALF)[None, :]
    inside = (head < QUERIES + 2 * KEY_VALUES) & (element < HALF)
    is_query, is_value = head < QUERIES, head >= QUERIES + KEY_VALUES

    position = tl.load(positions + token)
    sources = qkv + (token * (QUERIES + 2 * KEY_VALUES) + head) * SIZE + element
    first = tl.load(sources, inside, 0.0).to(tl.float32)
    second = tl.load(sources + HALF, inside, 0.0).to(tl.float32)
    if gains is not None:
        scale = tl.rsqrt(tl.sum(first * first + second * second, 1)[:, None] / SIZE + epsilon)
        gain = gains + tl.where(is_query, 0, SIZE) + element
        first = tl.where(is_value, first, first * scale * tl.load(gain, inside, 0.0))
        second = tl.where(is_value, second, second * scale * tl.load(gain + HALF, inside, 0.0))
    cos = tl.load(rotations + position * SIZE + element, element < HALF, 0.0)
    sin = tl.load(rotations + position * SIZE + HALF + element, element < HALF, 0.0)
    new_first = tl.where(is_value, first, first * cos - second * sin).to(qkv.dtype.element_ty)
    new_second = tl.where(is_value, second, second * cos + first * sin).to(qkv.dtype.element_ty)

    tl.debug_barrier()  # a tile smaller than the program is read by more threads than write it
    tl.store(sources, new_first, inside & is_query)
    tl.store(sources + HALF, new_second, inside & is_query)

    table = block_tables + tl.load(slots + token) * table_stride
    block = tl.load(table + position // BLOCK_TOKENS).to(tl.int64)
    plane = tl.where(is_value, 2 * (head - QUERIES - KEY_VALUES) + 1, 2 * (head - QUERIES))
    plane = block * 2 * KEY_VALUES + plane
    is_cached = ~is_query & (head < QUERIES + 2 * KEY_VALUES)
    write_heads(cache, plane, position, is_cached, new_first, new_second, SIZE)
