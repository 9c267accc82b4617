"""Attention's kernels. `attention.py` launches them, and says why they agree to the bit."""

import math

import triton
import triton.language as tl

from lockstep.kernels.cuda.activation import softcapped
from lockstep.kernels.cuda.cache import read_heads
from lockstep.kernels.cuda.primitives import locate

# Finite, so that a query which has seen no key yet never computes infinity minus infinity.
_LOWEST = tl.constexpr(-1e30)
NO_WINDOW = tl.constexpr(2**30)
_LOG2_E = tl.constexpr(math.log2(math.e))
_PLAN_TILE = tl.constexpr(256)


@triton.jit(
    do_not_specialize=["sequences", "capacity"],
    do_not_specialize_on_alignment=["given_starts", "positions"],
)
def plan_attention(
    given_starts: tl.tensor,
    positions: tl.tensor,
    starts: tl.tensor,
    split_items: tl.tensor,
    split_tokens: tl.tensor,
    entries: tl.tensor,
    prefill_tiles: tl.tensor,
    sequences: tl.tensor,
    capacity: tl.tensor,
    TILE_TOKENS: tl.constexpr,
    MOST_SPLIT_TOKENS: tl.constexpr,
    WINDOW: tl.constexpr,
    SPAN: tl.constexpr,
) -> None:
    """Fills in an `AttentionPlan`. Short chunks are split for as long as the workspace has room."""
    items_before, tokens_before, entries_before, tiles_before = 0, 0, 0, 0
    for first in range(0, sequences + 1, _PLAN_TILE):
        sequence = first + tl.arange(0, _PLAN_TILE)
        is_entry, is_sequence = sequence <= sequences, sequence < sequences
        if given_starts is None:
            start, count = sequence, is_sequence.to(tl.int32)
        else:
            start = tl.load(given_starts + sequence, is_entry, 0)
            count = tl.load(given_starts + sequence + 1, is_sequence, 0) - start
            count = tl.where(is_sequence, count, 0)
        _, spans = _spans_read(tl.load(positions + start, count > 0, 0), count, WINDOW, SPAN)
        # A chunk with a very long past would leave no room for the decoding after it.
        is_short = (count <= MOST_SPLIT_TOKENS) & ((count == 1) | (count * spans <= capacity // 4))
        wanted = tl.where(is_short, count * spans, 0)
        is_split = is_short & (entries_before + tl.cumsum(wanted, 0) <= capacity)
        tiles = tl.cdiv(count, TILE_TOKENS)

        tl.store(starts + sequence, start, is_entry)
        items_before = _sum_up(
            split_items + sequence, is_entry, items_before, is_split, tiles * spans
        )
        tokens_before = _sum_up(split_tokens + sequence, is_entry, tokens_before, is_split, count)
        entries_before = _sum_up(entries + sequence, is_entry, entries_before, is_split, wanted)
        tiles_before = _sum_up(prefill_tiles + sequence, is_entry, tiles_before, ~is_split, tiles)


@triton.jit
def _sum_up(
    entries: tl.tensor,
    is_entry: tl.tensor,
    before: tl.tensor,
    is_counted: tl.tensor,
    counts: tl.tensor,
) -> tl.tensor:
    """Stores the sum of the counts before each entry, and returns that of all."""
    counts = tl.where(is_counted, counts, 0)
    tl.store(entries, before + tl.cumsum(counts, 0) - counts, is_entry)
    return before + tl.sum(counts)


@triton.jit
def _spans_read(
    position: tl.tensor, count: tl.tensor, WINDOW: tl.constexpr, SPAN: tl.constexpr
) -> "tuple[tl.tensor, tl.tensor]":
    """The first span that `count` tokens from `position` on can see, and how many they can."""
    first = tl.maximum(position - WINDOW + 1, 0) // SPAN
    return first, tl.cdiv(position + count, SPAN) - first


@triton.jit(
    do_not_specialize=["sequences"],
    do_not_specialize_on_alignment=["slots", "positions", "last_keys"],
)
def attend(
    qkv: tl.tensor,
    qkv_stride: tl.tensor,
    cache: tl.tensor,
    rope_queries: tl.tensor,
    rope_keys: tl.tensor,
    slopes: tl.tensor,
    sinks: tl.tensor,
    slots: tl.tensor,
    positions: tl.tensor,
    last_keys: tl.tensor,
    block_tables: tl.tensor,
    table_stride: tl.tensor,
    sequences: tl.tensor,
    starts: tl.tensor,
    items: tl.tensor,
    entries: tl.tensor,
    partials: tl.tensor,  # [entries, QUERIES, PADDED + 4]: a blend, its peak and its total
    out: tl.tensor,
    out_stride: tl.tensor,
    QUERIES: tl.constexpr,
    SIZE: tl.constexpr,
    PADDED: tl.constexpr,
    WINDOW: tl.constexpr,
    SPAN: tl.constexpr,
    KEY_VALUES: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    GROUP_OFFSET: tl.constexpr,
    ROPE: tl.constexpr,
    PADDED_ROPE: tl.constexpr,
    SCALE: tl.constexpr,
    SOFTCAP: tl.constexpr,
    TILE_QUERIES: tl.constexpr,
    TILE_HEADS: tl.constexpr,
    TILE_KEYS: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr,
) -> None:
    """Attention.

    An item is a tile of queries with all its spans, or if there are `partials`, with one.
    """
    TILE_TOKENS: tl.constexpr = TILE_QUERIES // TILE_HEADS
    HEAD_TILES: tl.constexpr = (GROUP_SIZE + TILE_HEADS - 1) // TILE_HEADS
    kv_head = tl.program_id(0) // HEAD_TILES
    query, element = tl.arange(0, TILE_QUERIES), tl.arange(0, PADDED)[None, :]
    member = tl.program_id(0) % HEAD_TILES * TILE_HEADS + query % TILE_HEADS
    head, nth_token = kv_head * GROUP_SIZE + member - GROUP_OFFSET, query // TILE_HEADS
    is_head = (member < GROUP_SIZE) & (head >= 0) & (head < QUERIES)
    slope = None if slopes is None else tl.load(slopes + head, is_head, 0.0) * _LOG2_E

    item_count = tl.load(items + sequences)
    # Addresses hoisted out of this loop would take the registers that the inner ones need.
    for countdown in tl.range(
        tl.program_id(1), item_count, tl.num_programs(1), disable_licm=partials is None
    ):
        # A prompt's late tokens have the most keys, so they start first.
        sequence, item = locate(items, sequences, item_count - 1 - countdown)
        start = tl.load(starts + sequence)
        count, start_position = tl.load(starts + sequence + 1) - start, tl.load(positions + start)
        table = block_tables + tl.load(slots + start) * table_stride
        first_span, spans = _spans_read(start_position, count, WINDOW, SPAN)
        skipped = (item if partials is None else item // spans) * TILE_TOKENS
        first_position, tokens = start_position + skipped, tl.minimum(count - skipped, TILE_TOKENS)

        token, is_query = (start + skipped + nth_token).to(tl.int64), is_head & (nth_token < tokens)
        inside = is_query[:, None] & (element < SIZE)
        queries = tl.load(qkv + (token * qkv_stride + head * SIZE)[:, None] + element, inside, 0.0)
        if rope_queries is None:
            rotated = None
        else:
            channel = tl.arange(0, PADDED_ROPE)[None, :]
            sources = rope_queries + ((token * QUERIES + head) * ROPE)[:, None] + channel
            rotated = tl.load(sources, is_query[:, None] & (channel < ROPE), 0.0)

        if partials is None:
            peak = tl.full((TILE_QUERIES, 1), _LOWEST, tl.float32)
            total = tl.zeros((TILE_QUERIES, 1), tl.float32)
            blend = tl.zeros((TILE_QUERIES, PADDED), tl.float32)
            if last_keys is None:
                last_key, reach = None, tokens
            else:
                last_key = tl.load(last_keys + token, is_query, 0)
                reach = tl.load(last_keys + start + skipped + tokens - 1) + 1 - first_position
            first_span, spans = _spans_read(first_position, reach, WINDOW, SPAN)
            for span in range(first_span, first_span + spans):
                span_peak, span_total, span_blend = _attend_span(
                    queries, rotated, first_position, reach, nth_token, last_key, slope,
                    cache, rope_keys, kv_head, table, span,
                    SIZE, ROPE, WINDOW, SPAN, KEY_VALUES, SCALE, SOFTCAP, TILE_KEYS, BLOCK_TOKENS,
                )  # fmt: skip
                peak, total, blend = _merge(peak, total, blend, span_peak, span_total, span_blend)
            if sinks is not None:
                total += tl.exp2(tl.load(sinks + head, is_head, 0.0)[:, None] * _LOG2_E - peak)
            targets = out + (token * out_stride + head * SIZE)[:, None] + element
            tl.store(targets, _normalised(total, blend).to(out.dtype.element_ty), inside)
        else:
            peak, total, blend = _attend_span(
                queries, rotated, first_position, tokens, nth_token, None, slope,
                cache, rope_keys, kv_head, table, first_span + item % spans,
                SIZE, ROPE, WINDOW, SPAN, KEY_VALUES, SCALE, SOFTCAP, TILE_KEYS, BLOCK_TOKENS,
            )  # fmt: skip
            entry = tl.load(entries + sequence) + (skipped + nth_token) * spans + item % spans
            targets = partials + (entry * QUERIES + head)[:, None] * (PADDED + 4)
            tl.store(targets + element, blend, is_query[:, None])
            tl.store(targets + PADDED, peak, is_query[:, None])
            tl.store(targets + PADDED + 1, total, is_query[:, None])


@triton.jit
def _attend_span(
    queries: tl.tensor,
    rope_queries: tl.tensor,
    first_position: tl.tensor,
    reach: tl.tensor,  # how many keys from `first_position` on some query sees
    nth_token: tl.tensor,
    last_key: tl.tensor,
    slope: tl.tensor,
    cache: tl.tensor,
    rope_keys: tl.tensor,
    kv_head: tl.tensor,
    table: tl.tensor,
    span: tl.tensor,
    SIZE: tl.constexpr,
    ROPE: tl.constexpr,
    WINDOW: tl.constexpr,
    SPAN: tl.constexpr,
    KEY_VALUES: tl.constexpr,
    SCALE: tl.constexpr,
    SOFTCAP: tl.constexpr,
    TILE_KEYS: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr,
) -> "tuple[tl.tensor, tl.tensor, tl.tensor]":
    """The highest score, the sum of weights relative to it, and the values summed by weight."""
    oldest_key = tl.maximum(first_position - WINDOW + 1, 0)
    start = tl.maximum(span * SPAN, oldest_key // TILE_KEYS * TILE_KEYS)
    end = tl.minimum(span * SPAN + SPAN, first_position + reach)
    peak = tl.full((queries.shape[0],), _LOWEST, tl.float32)
    total = tl.zeros((queries.shape[0],), tl.float32)
    blend = tl.zeros(queries.shape, tl.float32)
    for first_key in range(start, end, TILE_KEYS):
        key = first_key + tl.arange(0, TILE_KEYS)
        is_kept = key < end
        if WINDOW < NO_WINDOW:
            is_kept &= key >= oldest_key  # a block behind the window may have been freed
        block = tl.load(table + key // BLOCK_TOKENS, is_kept, 0).to(tl.int64)
        plane = block if rope_keys is not None else 2 * (block * KEY_VALUES + kv_head)
        plane, is_written = plane[:, None], is_kept[:, None]

        keys = read_heads(cache, plane, key[:, None], is_written, queries, SIZE)
        scores = tl.dot(queries, tl.trans(keys))
        if rope_keys is not None:
            rotated = read_heads(rope_keys, plane, key[:, None], is_written, rope_queries, ROPE)
            scores = tl.dot(rope_queries, tl.trans(rotated), scores)
        if SOFTCAP is None:
            scores *= SCALE * _LOG2_E
        else:
            scores = softcapped(scores * SCALE, SOFTCAP) * _LOG2_E
        age = (first_position + nth_token)[:, None] - key[None, :]
        if slope is not None:
            scores -= slope[:, None] * age.to(tl.float32)
        if last_key is not None:
            is_seen = (key[None, :] <= last_key[:, None]) & (age < WINDOW)
            scores = tl.where(is_seen, scores, float("-inf"))
        # Only a tile at the diagonal, or at the window's far edge, has keys to hide.
        elif (first_key + TILE_KEYS > first_position) | (
            first_key < first_position + reach - WINDOW
        ):
            scores = tl.where(age.to(tl.uint32) < WINDOW, scores, float("-inf"))  # the future wraps

        new_peak = tl.maximum(peak, tl.max(scores, 1))
        decay = tl.exp2(peak - new_peak)
        weights = tl.exp2(scores - new_peak[:, None])
        if rope_keys is None:
            values = read_heads(cache, plane + 1, key[:, None], is_written, queries, SIZE)
        else:
            values = keys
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


@triton.jit(do_not_specialize=["sequences"], do_not_specialize_on_alignment=["positions"])
def merge_spans(
    partials: tl.tensor,
    positions: tl.tensor,
    sequences: tl.tensor,
    starts: tl.tensor,
    split_tokens: tl.tensor,
    entries: tl.tensor,
    sinks: tl.tensor,
    out: tl.tensor,
    out_stride: tl.tensor,
    QUERIES: tl.constexpr,
    SIZE: tl.constexpr,
    PADDED: tl.constexpr,
    WINDOW: tl.constexpr,
    SPAN: tl.constexpr,
) -> None:
    head, element = tl.program_id(0), tl.arange(0, PADDED)
    for item in range(tl.program_id(1), tl.load(split_tokens + sequences), tl.num_programs(1)):
        sequence, nth_token = locate(split_tokens, sequences, item)
        start = tl.load(starts + sequence)
        count = tl.load(starts + sequence + 1) - start
        _, spans = _spans_read(tl.load(positions + start), count, WINDOW, SPAN)
        first_entry = tl.load(entries + sequence) + nth_token * spans

        peak, total = tl.full((), _LOWEST, tl.float32), tl.full((), 0, tl.float32)
        blend = tl.zeros((PADDED,), tl.float32)
        # Unrolled, so that a long sequence's loads are in flight together.
        for entry in tl.range(first_entry, first_entry + spans, loop_unroll_factor=8):
            source = partials + (entry * QUERIES + head) * (PADDED + 4)
            span_peak, span_total = tl.load(source + PADDED), tl.load(source + PADDED + 1)
            peak, total, blend = _merge(
                peak, total, blend, span_peak, span_total, tl.load(source + element)
            )
        if sinks is not None:
            total += tl.exp2(tl.load(sinks + head) * _LOG2_E - peak)
        targets = out + (start + nth_token).to(tl.int64) * out_stride + head * SIZE + element
        tl.store(targets, _normalised(total, blend).to(out.dtype.element_ty), element < SIZE)
