"""Rotates queries in place, and writes rotated keys and their values to the cache."""

import triton
import triton.language as tl
from torch import Tensor

from lockstep.kernels.cuda.cache import write_heads
from lockstep.kernels.cuda.launch import Launch
from lockstep.kernels.layout import BLOCK_TOKENS, Heads
from lockstep.kernels.operands import Batch, LatentCache, Norm

_HEADS_IN_TILE = 16


def rope_and_cache(
    qkv: Tensor,
    rotations: Tensor | None,
    heads: Heads,
    batch: Batch,
    cache: Tensor,
    norm: Norm | None,
    query_scales: Tensor | None,
) -> Launch:
    assert qkv.is_contiguous()
    tables = batch.block_tables
    return Launch(
        _rope_and_cache,
        (len(qkv), triton.cdiv(heads.queries + 2 * heads.key_values, _HEADS_IN_TILE)),
        (
            qkv,
            rotations,
            query_scales,
            norm and norm.gain,
            norm and norm.epsilon,
            batch.slots,
            batch.positions,
            batch.rope_positions,
            tables,
            cache,
            tables.stride(0),
        ),
        {
            "QUERIES": heads.queries,
            "KEY_VALUES": heads.key_values,
            "SIZE": heads.size,
            "PADDED_HALF": triton.next_power_of_2(heads.size // 2),
            "NORMS_VALUES": norm is not None and len(norm.gain) == 3 * heads.size,
            "TILE": _HEADS_IN_TILE,
            "BLOCK_TOKENS": BLOCK_TOKENS,
            "num_warps": 4 if heads.size <= 256 else 8,
        },
    )


def rope_and_cache_latent(
    rope_queries: Tensor,
    kv: Tensor,
    norm: Norm,
    rotations: Tensor,
    batch: Batch,
    cache: LatentCache,
) -> Launch:
    assert rope_queries.is_contiguous() and kv.is_contiguous()
    tables, rope = batch.block_tables, rotations.shape[1]
    size, queries = kv.shape[1] - rope, rope_queries.shape[1] // rope
    return Launch(
        _rope_and_cache_latent,
        (len(kv), 1 + triton.cdiv(queries, _HEADS_IN_TILE)),
        (
            *(rope_queries, kv, norm.gain, norm.epsilon, rotations),
            *(batch.slots, batch.positions, tables, tables.stride(0), *cache),
        ),
        {
            "QUERIES": queries,
            "SIZE": size,
            "ROPE": rope,
            "PADDED_HALF": triton.next_power_of_2(size // 2),
            "PADDED_ROPE_HALF": triton.next_power_of_2(rope // 2),
            "TILE": _HEADS_IN_TILE,
            "BLOCK_TOKENS": BLOCK_TOKENS,
        },
    )


@triton.jit
def _halves(
    heads: tl.tensor, is_head: tl.tensor, SIZE: tl.constexpr, PADDED_HALF: tl.constexpr
) -> "tuple[tl.tensor, tl.tensor]":
    """The float32 halves of the heads that begin at `[rows, 1]` places, padded with zeros."""
    element = tl.arange(0, PADDED_HALF)[None, :]
    inside = is_head & (element < SIZE // 2)
    first = tl.load(heads + element, inside, 0.0).to(tl.float32)
    return first, tl.load(heads + SIZE // 2 + element, inside, 0.0).to(tl.float32)


@triton.jit
def _normed(
    first: tl.tensor,
    second: tl.tensor,
    gains: tl.tensor,
    is_normed: tl.tensor,
    epsilon: tl.tensor,
    SIZE: tl.constexpr,
) -> "tuple[tl.tensor, tl.tensor]":
    scale = tl.rsqrt(tl.sum(first * first + second * second, 1)[:, None] / SIZE + epsilon)
    first_gain, second_gain = _halves(gains, is_normed, SIZE, first.shape[1])
    first = tl.where(is_normed, first * scale * first_gain, first)
    return first, tl.where(is_normed, second * scale * second_gain, second)


@triton.jit
def _rotated(
    first: tl.tensor, second: tl.tensor, rotation: tl.tensor, SIZE: tl.constexpr
) -> "tuple[tl.tensor, tl.tensor]":
    cos, sin = _halves(rotation, True, SIZE, first.shape[1])
    return first * cos - second * sin, second * cos + first * sin


@triton.jit
def _store_halves(
    heads: tl.tensor, is_head: tl.tensor, first: tl.tensor, second: tl.tensor, SIZE: tl.constexpr
) -> None:
    element = tl.arange(0, first.shape[1])[None, :]
    tl.debug_barrier()  # a tile smaller than the program is read by more threads than write it
    tl.store(heads + element, first, is_head & (element < SIZE // 2))
    tl.store(heads + SIZE // 2 + element, second, is_head & (element < SIZE // 2))


@triton.jit(do_not_specialize_on_alignment=["slots", "positions", "rope_positions"])
def _rope_and_cache(
    qkv: tl.tensor,
    rotations: tl.tensor,
    query_scales: tl.tensor,
    gains: tl.tensor,
    epsilon: tl.tensor,
    slots: tl.tensor,
    positions: tl.tensor,
    rope_positions: tl.tensor,
    block_tables: tl.tensor,
    cache: tl.tensor,
    table_stride: tl.tensor,
    QUERIES: tl.constexpr,
    KEY_VALUES: tl.constexpr,
    SIZE: tl.constexpr,
    PADDED_HALF: tl.constexpr,
    NORMS_VALUES: tl.constexpr,
    TILE: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    head = (tl.program_id(1) * TILE + tl.arange(0, TILE))[:, None]
    is_head = head < QUERIES + 2 * KEY_VALUES
    is_query, is_value = head < QUERIES, head >= QUERIES + KEY_VALUES

    position = tl.load(positions + token)
    sources = qkv + (token * (QUERIES + 2 * KEY_VALUES) + head) * SIZE
    first, second = _halves(sources, is_head, SIZE, PADDED_HALF)
    if gains is not None:
        gain = gains + tl.where(is_query, 0, tl.where(is_value, 2 * SIZE, SIZE))
        is_normed = is_head if NORMS_VALUES else ~is_value
        first, second = _normed(first, second, gain, is_normed, epsilon, SIZE)
    if rotations is not None:
        row = position if rope_positions is None else tl.load(rope_positions + token)
        new_first, new_second = _rotated(first, second, rotations + row * SIZE, SIZE)
        first, second = tl.where(is_value, first, new_first), tl.where(is_value, second, new_second)
    if query_scales is not None:
        scale = tl.where(is_query, tl.load(query_scales + position), 1.0)
        first, second = first * scale, second * scale
    first, second = first.to(qkv.dtype.element_ty), second.to(qkv.dtype.element_ty)
    _store_halves(sources, is_query, first, second, SIZE)

    table = block_tables + tl.load(slots + token) * table_stride
    block = tl.load(table + position // BLOCK_TOKENS).to(tl.int64)
    plane = tl.where(is_value, 2 * (head - QUERIES - KEY_VALUES) + 1, 2 * (head - QUERIES))
    plane = block * 2 * KEY_VALUES + plane
    write_heads(cache, plane, position, is_head & ~is_query, first, second, SIZE)


@triton.jit(do_not_specialize_on_alignment=["slots", "positions"])
def _rope_and_cache_latent(
    rope_queries: tl.tensor,
    kv: tl.tensor,
    gain: tl.tensor,
    epsilon: tl.tensor,
    rotations: tl.tensor,
    slots: tl.tensor,
    positions: tl.tensor,
    block_tables: tl.tensor,
    table_stride: tl.tensor,
    latents: tl.tensor,
    rope_keys: tl.tensor,
    QUERIES: tl.constexpr,
    SIZE: tl.constexpr,
    ROPE: tl.constexpr,
    PADDED_HALF: tl.constexpr,
    PADDED_ROPE_HALF: tl.constexpr,
    TILE: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr,
) -> None:
    """A token's first program fills the cache, and each of the others rotates a tile of queries."""
    dtype: tl.constexpr = kv.dtype.element_ty
    token = tl.program_id(0).to(tl.int64)
    position = tl.load(positions + token)
    rotation = rotations + position * ROPE
    if tl.program_id(1) == 0:
        table = block_tables + tl.load(slots + token) * table_stride
        zero, always = tl.zeros((1, 1), tl.int64), tl.full((1, 1), 1, tl.int1)
        block, source = tl.load(table + position // BLOCK_TOKENS) + zero, kv + token * (SIZE + ROPE)
        left, right = _halves(source + zero, always, SIZE, PADDED_HALF)
        left, right = _normed(left, right, gain + zero, always, epsilon, SIZE)
        write_heads(latents, block, position, always, left.to(dtype), right.to(dtype), SIZE)
        low, high = _halves(source + SIZE + zero, always, ROPE, PADDED_ROPE_HALF)
        low, high = _rotated(low, high, rotation, ROPE)
        write_heads(rope_keys, block, position, always, low.to(dtype), high.to(dtype), ROPE)
    else:
        head = ((tl.program_id(1) - 1) * TILE + tl.arange(0, TILE))[:, None]
        sources = rope_queries + (token * QUERIES + head) * ROPE
        first, second = _halves(sources, head < QUERIES, ROPE, PADDED_ROPE_HALF)
        first, second = _rotated(first, second, rotation, ROPE)
        _store_halves(sources, head < QUERIES, first.to(dtype), second.to(dtype), ROPE)
