"""The draw of a token, with no sort, and the normaliser of log-probabilities.

A row is cut into parts by the size of the vocabulary alone, and each part is a program. The last
of a row's programs to finish combines their reports, so no sum depends on the batch or on timing.

Top-p is done by rejection. Gumbel-max picks a candidate, which is in the nucleus if the tokens
above it weigh less than top-p of the whole. If they do not, the next candidate is the pick among
those tokens. The noise stays the same, so this ends at the very token that a sort would give.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from lockstep.kernels.cuda.launch import Launch
from lockstep.kernels.cuda.primitives import is_last_to_arrive, load_fresh
from lockstep.kernels.interface import NO_TOKEN
from lockstep.kernels.operands import SamplingTable

_PART_TOKENS = 4096
_SPLIT_ROUNDS = 3  # at a top-p of 0.9, one row in 200 needs more, which one program then runs
_MOST_LISTED = 256  # the highest top-k for which parts list their own best

_SEARCH_TILE = tl.constexpr(2048)
_INFINITY = tl.constexpr(float("inf"))
_NO_TOKEN = tl.constexpr(NO_TOKEN)
_FIELDS = tl.constexpr(4)  # of a part's report, and of a row's state:
_PEAK = tl.constexpr(0)  # its highest logit
_FLOOR = tl.constexpr(1)  # the lowest that top-k keeps
_NUCLEUS = tl.constexpr(2)  # the weight that top-p keeps
_CANDIDATE = tl.constexpr(3)  # the candidate's logit: -inf before the first, the peak once drawn


def sample(
    logits: Tensor, slots: Tensor, positions: Tensor, table: SamplingTable, out: Tensor
) -> list[Launch]:
    grid, reports, arrivals, tiling = _parts(logits)
    rows = len(logits)
    states = logits.new_empty(rows, _FIELDS.value)
    lists = logits.new_empty(rows, grid[0] * _MOST_LISTED)
    common = (logits, logits.stride(0), slots, table.temperature, reports, arrivals, states, out)
    racing = (positions, table.top_p, table.min_p, table.noise_key)
    return [
        Launch(_scan, grid, (*common, table.top_k, lists), tiling | {"MOST_LISTED": _MOST_LISTED}),
        *(
            Launch(_race, grid, (*common, *racing, rounds_left), tiling)
            for rounds_left in reversed(range(_SPLIT_ROUNDS))
        ),
    ]


def log_sum_exp(logits: Tensor, out: Tensor) -> Launch:
    grid, reports, arrivals, tiling = _parts(logits)
    return Launch(_log_sum_exp, grid, (logits, logits.stride(0), reports, arrivals, out), tiling)


def _parts(logits: Tensor) -> tuple[tuple[int, int], Tensor, Tensor, dict[str, int]]:
    """The grid, room for each part's report, each row's count of arrivals, and the constants."""
    rows, vocabulary = logits.shape
    part = min(_PART_TOKENS, triton.next_power_of_2(vocabulary))
    parts = triton.cdiv(vocabulary, part)
    return (
        (parts, rows),
        logits.new_empty(rows, parts, _FIELDS.value),
        logits.new_zeros(rows, dtype=torch.int32),
        {
            "VOCABULARY": vocabulary,
            "PART": part,
            "PADDED_PARTS": triton.next_power_of_2(parts),
            "num_warps": max(1, part // 256),
        },
    )


@triton.jit(do_not_specialize_on_alignment=["slots"])
def _scan(
    logits: tl.tensor,
    logits_stride: tl.tensor,
    slots: tl.tensor,
    temperatures: tl.tensor,
    reports: tl.tensor,
    arrivals: tl.tensor,
    states: tl.tensor,
    out: tl.tensor,
    top_ks: tl.tensor,
    lists: tl.tensor,
    VOCABULARY: tl.constexpr,
    PART: tl.constexpr,
    PADDED_PARTS: tl.constexpr,
    MOST_LISTED: tl.constexpr,
) -> None:
    """Finds each row's peak and top-k's floor. That settles greedy rows, and unusable ones."""
    part, parts, number = tl.program_id(0), tl.num_programs(0), tl.program_id(1).to(tl.int64)
    row, slot = logits + number * logits_stride, tl.load(slots + number)
    reports, lists = reports + number * parts * _FIELDS, lists + number * parts * MOST_LISTED
    is_drawn = tl.load(temperatures + slot) > 1e-37  # a GPU may take anything smaller for zero
    top_k = tl.load(top_ks + slot)
    has_top_k = is_drawn & (top_k > 0) & (top_k < VOCABULARY)

    token = part * PART + tl.arange(0, PART)
    values = tl.load(row + token, token < VOCABULARY, -_INFINITY)
    values = tl.where(values == values, values, _INFINITY)  # a NaN counts as infinity
    peak, lowest = tl.max(values), tl.min(tl.where(values > -_INFINITY, values, _INFINITY))
    _report(reports, part, peak, lowest, tl.min(tl.where(values == peak, token, VOCABULARY)))
    if has_top_k & (top_k <= MOST_LISTED):
        count = tl.minimum(PART, VOCABULARY - part * PART)
        kth = _kth_highest(top_k, row + part * PART, count, lowest, peak)
        # The part's best k, in any order. Ties fill the list up, and then banned tokens.
        is_above, entry = values > kth, tl.arange(0, MOST_LISTED)
        places = tl.cumsum(is_above.to(tl.int32), 0) - 1
        tl.store(lists + part * top_k + places, values, is_above & (places < top_k))
        filling = tl.where(entry < tl.sum((values >= kth).to(tl.int32)), kth, -_INFINITY)
        is_left = (entry >= tl.sum(is_above.to(tl.int32))) & (entry < top_k)
        tl.store(lists + part * top_k + entry, filling, is_left)

    if is_last_to_arrive(arrivals + number, parts):
        peaks, lowests, tokens = _reports(reports, -_INFINITY, _INFINITY, PADDED_PARTS)
        peak, floor = tl.max(peaks), tl.min(lowests)
        is_usable = tl.abs(peak) < _INFINITY
        if has_top_k:
            searched, count = row, VOCABULARY
            if top_k <= MOST_LISTED:
                searched, count = lists, parts * top_k
            floor = _kth_highest(top_k, searched, count, floor, peak)
        best = tl.min(tl.where(peaks == peak, tokens, VOCABULARY))
        tl.store(out + number, tl.where(is_usable, best, _NO_TOKEN))
        state = states + number * _FIELDS
        tl.store(state + _PEAK, peak)
        tl.store(state + _FLOOR, floor)
        tl.store(state + _CANDIDATE, tl.where(is_usable & is_drawn, -_INFINITY, peak))


@triton.jit(
    do_not_specialize=["rounds_left"], do_not_specialize_on_alignment=["slots", "positions"]
)
def _race(
    logits: tl.tensor,
    logits_stride: tl.tensor,
    slots: tl.tensor,
    temperatures: tl.tensor,
    reports: tl.tensor,
    arrivals: tl.tensor,
    states: tl.tensor,
    out: tl.tensor,
    positions: tl.tensor,
    top_ps: tl.tensor,
    min_ps: tl.tensor,
    noise_keys: tl.tensor,
    rounds_left: tl.tensor,
    VOCABULARY: tl.constexpr,
    PART: tl.constexpr,
    PADDED_PARTS: tl.constexpr,
) -> None:
    """A round: weighs the tokens above the candidate, and picks the next candidate among them.

    Gumbel-max is run as a race, in which a token arrives after an exponential time over its weight.
    """
    parts, number = tl.num_programs(0), tl.program_id(1).to(tl.int64)
    state = states + number * _FIELDS
    peak, candidate = tl.load(state + _PEAK), tl.load(state + _CANDIDATE)
    if candidate == peak:
        return
    floor, nucleus = tl.load(state + _FLOOR), tl.load(state + _NUCLEUS)
    row, slot = logits + number * logits_stride, tl.load(slots + number)
    reports += number * parts * _FIELDS
    temperature, top_p = tl.load(temperatures + slot), tl.load(top_ps + slot)
    min_p, key = tl.load(min_ps + slot), tl.load(noise_keys + slot).to(tl.uint64, bitcast=True)
    position = tl.load(positions + number).to(tl.uint64)

    first, count = tl.program_id(0), 1  # the parts that this program takes
    while count > 0:
        for part in range(first, first + count):
            token = part * PART + tl.arange(0, PART)
            values = tl.load(row + token, token < VOCABULARY, -_INFINITY)
            is_kept = (values >= floor) & (values > candidate)
            weight = tl.where(is_kept, tl.exp((values - peak) / temperature), 0.0)
            arrival = _exponential_noise(key, position, token) / weight
            arrival = tl.where(is_kept & (weight >= min_p), arrival, _INFINITY)
            earliest = tl.min(arrival)
            winner = tl.min(tl.where(arrival == earliest, token, VOCABULARY))
            _report(reports, part, tl.sum(weight), earliest, winner)

        is_last = is_last_to_arrive(arrivals + number, parts // count)
        first, count = 0, 0
        if is_last:
            weights, times, winners = _reports(reports, 0.0, _INFINITY, PADDED_PARTS)
            above = tl.sum(weights)
            nucleus = tl.where(candidate == -_INFINITY, top_p * above, nucleus)
            if (candidate > -_INFINITY) & (above < nucleus):
                candidate = peak
            else:
                drawn = tl.min(tl.where(times == tl.min(times), winners, VOCABULARY))
                tl.store(out + number, drawn)
                candidate = tl.where(top_p < 1, tl.load(row + drawn), peak)
            tl.store(state + _NUCLEUS, nucleus)
            tl.store(state + _CANDIDATE, candidate)
            count = tl.where((rounds_left == 0) & (candidate < peak), parts, 0)


@triton.jit
def _log_sum_exp(
    logits: tl.tensor,
    logits_stride: tl.tensor,
    reports: tl.tensor,
    arrivals: tl.tensor,
    out: tl.tensor,
    VOCABULARY: tl.constexpr,
    PART: tl.constexpr,
    PADDED_PARTS: tl.constexpr,
) -> None:
    part, parts, number = tl.program_id(0), tl.num_programs(0), tl.program_id(1).to(tl.int64)
    reports += number * parts * _FIELDS
    token = part * PART + tl.arange(0, PART)
    values = tl.load(logits + number * logits_stride + token, token < VOCABULARY, -_INFINITY)
    peak = tl.maximum(tl.max(values), -1e30)  # finite, even if the whole part is banned
    _report(reports, part, peak, tl.sum(tl.exp(values - peak)), part)
    if is_last_to_arrive(arrivals + number, parts):
        peaks, weights, _ = _reports(reports, -_INFINITY, 0.0, PADDED_PARTS)
        peak = tl.max(peaks)
        tl.store(out + number, peak + tl.log(tl.sum(weights * tl.exp(peaks - peak))))


@triton.jit
def _report(
    reports: tl.tensor, part: tl.tensor, first: tl.tensor, second: tl.tensor, token: tl.tensor
) -> None:
    """Stores what a part found: two floats and a token."""
    tl.store(reports + part * _FIELDS, first)
    tl.store(reports + part * _FIELDS + 1, second)
    tl.store(reports.to(tl.pointer_type(tl.int32)) + part * _FIELDS + 2, token)


@triton.jit
def _reports(
    reports: tl.tensor, no_first: tl.tensor, no_second: tl.tensor, PADDED_PARTS: tl.constexpr
) -> "tuple[tl.tensor, tl.tensor, tl.tensor]":
    """What all of a row's parts found, padded with the two given floats."""
    part = tl.arange(0, PADDED_PARTS)
    is_part = part < tl.num_programs(0)
    return (
        load_fresh(reports + part * _FIELDS, is_part, no_first),
        load_fresh(reports + part * _FIELDS + 1, is_part, no_second),
        load_fresh(reports.to(tl.pointer_type(tl.int32)) + part * _FIELDS + 2, is_part, 0),
    )


@triton.jit
def _kth_highest(
    k: tl.tensor,
    source: tl.tensor,
    count: tl.tensor,
    low: tl.tensor,
    high: tl.tensor,
) -> tl.tensor:
    """The k-th highest of `count` logits from `low` to `high`, or `low` if there are fewer.

    It bisects. Both bounds move to logits that exist, so they meet after about a dozen passes.
    """
    while (low < high) & (high < _INFINITY):
        middle = 0.5 * low + 0.5 * high
        middle = tl.where(middle > low, middle, high)
        kept = tl.zeros((_SEARCH_TILE,), tl.int32)
        above = tl.full((_SEARCH_TILE,), _INFINITY, tl.float32)
        below = tl.full((_SEARCH_TILE,), -_INFINITY, tl.float32)
        for start in range(0, count, _SEARCH_TILE):
            index = start + tl.arange(0, _SEARCH_TILE)
            values = load_fresh(source + index, index < count, -_INFINITY)
            kept += (values >= middle).to(tl.int32)
            above = tl.minimum(above, tl.where(values >= middle, values, _INFINITY))
            below = tl.maximum(below, tl.where(values >= middle, -_INFINITY, values))
        if tl.sum(kept) >= k:
            low = tl.min(above)
        else:
            high = tl.max(below)
    return low


@triton.jit
def _exponential_noise(key: tl.tensor, position: tl.tensor, token: tl.tensor) -> tl.tensor:
    """-log(1 - u), for the u that SplitMix64's output function makes of a counter."""
    bits = key + ((position << 32) | token.to(tl.uint64)) * 0x9E3779B97F4A7C15
    bits = (bits ^ (bits >> 30)) * 0xBF58476D1CE4E5B9
    bits = (bits ^ (bits >> 27)) * 0x94D049BB133111EB
    word = (bits >> 32).to(tl.uint32)
    uniform = (word.to(tl.float32) + 0.5) * 2.0**-32
    complement = ((word ^ 0xFFFFFFFF).to(tl.float32) + 0.5) * 2.0**-32
    # Rare tokens win only with a tiny u, which 1 - u would round away.
    series = uniform * (1 + uniform * (1 / 2 + uniform * (1 / 3 + uniform * (1 / 4))))
    return tl.where(uniform < 1 / 32, series, -tl.log(complement))
