"""Paged flash attention, with one arithmetic for prefill and for split-key decode.

Keys are cut by absolute position into spans, and spans into tiles. Each span gets a running
softmax of its own, and the spans are merged in order. Prefill walks a query's spans in one
program. Decode gives them to several, and merges them in a second kernel. Both use the same tile
shape and warps, so even the sums within a tile have one order. A key that a query may not see
gets a weight of exactly zero, which changes no sum.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from lockstep.kernels.cuda.cache import read_heads
from lockstep.kernels.cuda.launch import Launch
from lockstep.kernels.interface import Batch
from lockstep.kernels.layout import BLOCK_TOKENS, Heads

SPAN_KEYS = 512
_QUERIES_IN_TILE = 64  # pairs of a token and a head, all reading one KV head
_PROGRAMS_TO_FILL_DEVICE = 512
_LEAST_HELPERS = 4  # even in a full batch, one long sequence must not hold up the rest
_PARTIAL_FLOATS = 2**26
_NO_WINDOW = 2**30

# Finite, so that a query which has seen no key yet never computes infinity minus infinity.
_LOWEST = tl.constexpr(-1e30)
_LOG2_E = tl.constexpr(math.log2(math.e))


class Attention:
    """Owns the scratch memory of split decoding, which stays in place for CUDA graphs."""

    def __init__(self, device: torch.device) -> None:
        self._partials = torch.empty(_PARTIAL_FLOATS, device=device)

    def launches(
        self,
        qkv: Tensor,
        heads: Heads,
        batch: Batch,
        cache: Tensor,
        out: Tensor,
        slopes: Tensor | None,
    ) -> list[Launch]:
        tokens, tables = len(qkv), batch.block_tables
        padded_size = max(16, triton.next_power_of_2(heads.size))
        tile_heads = min(heads.group_size, _QUERIES_IN_TILE)
        head_tiles = heads.key_values * triton.cdiv(heads.group_size, tile_heads)
        spans = triton.cdiv(tables.shape[1] * BLOCK_TOKENS, SPAN_KEYS)

        if batch.starts is None:
            sequences = query_tiles = tokens
            fits = tokens * heads.queries * spans * (padded_size + 4) <= _PARTIAL_FLOATS
            wanted = max(_LEAST_HELPERS, _PROGRAMS_TO_FILL_DEVICE // max(1, tokens * head_tiles))
            helpers = min(spans, wanted) if fits else 1
        else:
            sequences, helpers = len(batch.starts) - 1, 1
            query_tiles = tokens // (_QUERIES_IN_TILE // tile_heads) + sequences
        partials = self._partials if helpers > 1 else None

        shape = {
            "QUERIES": heads.queries,
            "SIZE": heads.size,
            "PADDED": padded_size,
            "WINDOW": heads.window or _NO_WINDOW,
            "SPAN": SPAN_KEYS,
            "SPANS": spans,
        }
        is_wide = padded_size > 128
        places = (batch.seats, batch.positions, batch.starts, sequences, tables, tables.stride(0))
        attend = Launch(
            _attend,
            (query_tiles, head_tiles, helpers),
            (qkv, qkv.stride(0), cache, slopes, *places, partials, out, out.stride(0)),
            shape
            | {
                "KEY_VALUES": heads.key_values,
                "GROUP_SIZE": heads.group_size,
                "GROUP_OFFSET": heads.group_offset,
                "SCALE": heads.size**-0.5,
                "TILE_QUERIES": _QUERIES_IN_TILE,
                "TILE_HEADS": tile_heads,
                "TILE_KEYS": 32 if is_wide else 64,
                "BLOCK_TOKENS": BLOCK_TOKENS,
                "num_warps": 8 if is_wide else 4,
                "num_stages": 3,
            },
        )
        if partials is None:
            return [attend]
        arguments = (partials, batch.positions, out, out.stride(0))
        return [
            attend,
            Launch(_merge_spans, (tokens, heads.queries), arguments, shape | {"num_warps": 1}),
        ]


@triton.jit(
    do_not_specialize=["sequences"], do_not_specialize_on_alignment=["seats", "positions", "starts"]
)
def _attend(
    qkv: tl.tensor,
    qkv_stride: tl.tensor,
    cache: tl.tensor,
    slopes: tl.tensor,
    seats: tl.tensor,
    positions: tl.tensor,
    starts: tl.tensor,
    sequences: tl.tensor,
    block_tables: tl.tensor,
    table_stride: tl.tensor,
    partials: tl.tensor,  # [tokens, QUERIES, SPANS, PADDED + 4]: a blend, its peak and its total
    out: tl.tensor,
    out_stride: tl.tensor,
    QUERIES: tl.constexpr,
    SIZE: tl.constexpr,
    PADDED: tl.constexpr,
    WINDOW: tl.constexpr,
    SPAN: tl.constexpr,
    SPANS: tl.constexpr,
    KEY_VALUES: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    GROUP_OFFSET: tl.constexpr,
    SCALE: tl.constexpr,
    TILE_QUERIES: tl.constexpr,
    TILE_HEADS: tl.constexpr,
    TILE_KEYS: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr,
) -> None:
    if starts is None:
        first_token, token_count = tl.program_id(0), 1
    else:
        first_token, token_count = _find_tokens(starts, sequences, TILE_QUERIES // TILE_HEADS)
        if token_count <= 0:
            return
    HEAD_TILES: tl.constexpr = (GROUP_SIZE + TILE_HEADS - 1) // TILE_HEADS
    kv_head = tl.program_id(1) // HEAD_TILES
    query = tl.arange(0, TILE_QUERIES)
    member = tl.program_id(1) % HEAD_TILES * TILE_HEADS + query % TILE_HEADS
    head = kv_head * GROUP_SIZE + member - GROUP_OFFSET
    nth_token = query // TILE_HEADS
    is_query = (nth_token < token_count) & (member < GROUP_SIZE) & (head >= 0) & (head < QUERIES)
    token = (first_token + nth_token).to(tl.int64)
    element = tl.arange(0, PADDED)[None, :]
    inside = is_query[:, None] & (element < SIZE)
    queries = tl.load(qkv + (token * qkv_stride + head * SIZE)[:, None] + element, inside, 0.0)
    slope = None if slopes is None else tl.load(slopes + head, is_query, 0.0) * _LOG2_E

    first_position = tl.load(positions + first_token)
    position = first_position + nth_token
    first_key, end_key = tl.maximum(first_position - WINDOW + 1, 0), first_position + token_count
    table = block_tables + tl.load(seats + first_token) * table_stride

    peak = tl.full((TILE_QUERIES, 1), _LOWEST, tl.float32)
    total = tl.zeros((TILE_QUERIES, 1), tl.float32)
    blend = tl.zeros((TILE_QUERIES, PADDED), tl.float32)
    for span in range(
        first_key // SPAN + tl.program_id(2), tl.cdiv(end_key, SPAN), tl.num_programs(2)
    ):
        start = tl.maximum(span * SPAN, first_key // TILE_KEYS * TILE_KEYS)
        end = tl.minimum(span * SPAN + SPAN, end_key)
        span_peak, span_total, span_blend = _attend_span(
            queries, position, slope, cache, kv_head, table, start, end,
            SIZE, WINDOW, KEY_VALUES, SCALE, TILE_KEYS, BLOCK_TOKENS,
        )  # fmt: skip
        if partials is None:
            peak, total, blend = _merge(peak, total, blend, span_peak, span_total, span_blend)
        else:
            trays = partials + ((token * QUERIES + head) * SPANS + span)[:, None] * (PADDED + 4)
            tl.store(trays + element, span_blend, is_query[:, None])
            tl.store(trays + PADDED, span_peak, is_query[:, None])
            tl.store(trays + PADDED + 1, span_total, is_query[:, None])
    if partials is None:
        targets = out + (token * out_stride + head * SIZE)[:, None] + element
        tl.store(targets, _normalised(total, blend).to(out.dtype.element_ty), inside)


@triton.jit
def _find_tokens(
    starts: tl.tensor, sequences: tl.tensor, TILE_TOKENS: tl.constexpr
) -> "tuple[tl.tensor, tl.tensor]":
    """Sequence s owns the tiles from starts[s] // TILE_TOKENS + s on, of which one may be empty."""
    tile = (
        tl.num_programs(0) - 1 - tl.program_id(0)
    )  # late tokens have the most keys: start them first
    low, high = 0, sequences
    while high - low > 1:
        middle = (low + high) // 2
        is_at_or_before = tl.load(starts + middle) // TILE_TOKENS + middle <= tile
        low, high = tl.where(is_at_or_before, middle, low), tl.where(is_at_or_before, high, middle)
    start = tl.load(starts + low)
    first_token = start + (tile - start // TILE_TOKENS - low) * TILE_TOKENS
    return first_token, tl.minimum(TILE_TOKENS, tl.load(starts + low + 1) - first_token)


@triton.jit
def _attend_span(
    queries: tl.tensor,
    position: tl.tensor,
    slope: tl.tensor,
    cache: tl.tensor,
    kv_head: tl.tensor,
    table: tl.tensor,
    start: tl.tensor,
    end: tl.tensor,
    SIZE: tl.constexpr,
    WINDOW: tl.constexpr,
    KEY_VALUES: tl.constexpr,
    SCALE: tl.constexpr,
    TILE_KEYS: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr,
) -> "tuple[tl.tensor, tl.tensor, tl.tensor]":
    """The highest score, the sum of weights relative to it, and the values summed by weight."""
    peak = tl.full((queries.shape[0],), _LOWEST, tl.float32)
    total = tl.zeros((queries.shape[0],), tl.float32)
    blend = tl.zeros(queries.shape, tl.float32)
    for first_key in range(start, end, TILE_KEYS):
        key = first_key + tl.arange(0, TILE_KEYS)
        block = tl.load(table + key // BLOCK_TOKENS, key < end, 0).to(tl.int64)
        plane, is_written = 2 * (block * KEY_VALUES + kv_head)[:, None], (key < end)[:, None]

        keys = read_heads(cache, plane, key[:, None], is_written, queries, SIZE)
        scores = tl.dot(queries, tl.trans(keys)) * (SCALE * _LOG2_E)
        age = position[:, None] - key[None, :]
        if slope is not None:
            scores -= slope[:, None] * age.to(tl.float32)
        scores = tl.where(
            age.to(tl.uint32) < WINDOW, scores, float("-inf")
        )  # the future wraps round

        new_peak = tl.maximum(peak, tl.max(scores, 1))
        decay = tl.exp2(peak - new_peak)
        weights = tl.exp2(scores - new_peak[:, None])
        values = read_heads(cache, plane + 1, key[:, None], is_written, queries, SIZE)
        blend = tl.dot(weights.to(values.dtype), values, blend * decay[:, None])
        peak, total = new_peak, total * decay + tl.sum(weights, 1)
    return peak[:, None], total[:, None], blend


@triton.jit
def _merge(
    peak: tl.tensor,
    total: tl.tensor,
    blend: tl.tensor,
    span_peak: tl.tensor,
    span_total: tl.tensor,
    span_blend: tl.tensor,
) -> "tuple[tl.tensor, tl.tensor, tl.tensor]":
    new_peak = tl.maximum(peak, span_peak)
    old, new = tl.exp2(peak - new_peak), tl.exp2(span_peak - new_peak)
    return new_peak, total * old + span_total * new, blend * old + span_blend * new


@triton.jit
def _normalised(total: tl.tensor, blend: tl.tensor) -> tl.tensor:
    return blend * (1 / tl.maximum(total, 0.5))  # a real query's total is at least 1


@triton.jit(do_not_specialize_on_alignment=["positions"])
def _merge_spans(
    partials: tl.tensor,
    positions: tl.tensor,
    out: tl.tensor,
    out_stride: tl.tensor,
    QUERIES: tl.constexpr,
    SIZE: tl.constexpr,
    PADDED: tl.constexpr,
    WINDOW: tl.constexpr,
    SPAN: tl.constexpr,
    SPANS: tl.constexpr,
) -> None:
    token, head = tl.program_id(0), tl.program_id(1)
    position = tl.load(positions + token)
    element = tl.arange(0, PADDED)
    peak, total = tl.full((), _LOWEST, tl.float32), tl.full((), 0, tl.float32)
    blend = tl.zeros((PADDED,), tl.float32)
    for span in range(tl.maximum(position - WINDOW + 1, 0) // SPAN, position // SPAN + 1):
        tray = partials + ((token * QUERIES + head) * SPANS + span) * (PADDED + 4)
        span_peak, span_total = tl.load(tray + PADDED), tl.load(tray + PADDED + 1)
        peak, total, blend = _merge(
            peak, total, blend, span_peak, span_total, tl.load(tray + element)
        )
    targets = out + token * out_stride + head * SIZE + element
    tl.store(targets, _normalised(total, blend).to(out.dtype.element_ty), element < SIZE)
