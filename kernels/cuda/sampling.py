"""The draw of a token, and the normaliser of log-probabilities. A row is one program."""

import triton
import triton.language as tl
from torch import Tensor

from lockstep.kernels.cuda.launch import Launch
from lockstep.kernels.interface import NO_TOKEN, SamplingTable

_INFINITY = tl.constexpr(float("inf"))
_NO_TOKEN = tl.constexpr(NO_TOKEN)


def sample(
    logits: Tensor, seats: Tensor, positions: Tensor, table: SamplingTable, out: Tensor
) -> Launch:
    settings = (table.temperature, table.top_k, table.top_p, table.min_p, table.noise_key)
    arguments = (logits, logits.stride(0), seats, positions, *settings, out)
    return Launch(_sample, (len(logits),), arguments, _tiling(logits))


def log_sum_exp(logits: Tensor, out: Tensor) -> Launch:
    return Launch(_log_sum_exp, (len(logits),), (logits, logits.stride(0), out), _tiling(logits))


def _tiling(logits: Tensor) -> dict[str, int]:
    vocabulary = logits.shape[1]
    tile = min(4096, triton.next_power_of_2(vocabulary))
    return {"VOCABULARY": vocabulary, "TILE": tile, "num_warps": max(1, tile // 256)}


@triton.jit(do_not_specialize_on_alignment=["seats", "positions"])
def _sample(
    logits: tl.tensor,
    logits_stride: tl.tensor,
    seats: tl.tensor,
    positions: tl.tensor,
    temperatures: tl.tensor,
    top_ks: tl.tensor,
    top_ps: tl.tensor,
    min_ps: tl.tensor,
    noise_keys: tl.tensor,
    out: tl.tensor,
    VOCABULARY: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    number = tl.program_id(0)
    row, seat = logits + number.to(tl.int64) * logits_stride, tl.load(seats + number)
    temperature = tl.load(temperatures + seat)
    floor, peak, winner = _extremes(row, VOCABULARY, TILE)
    if tl.abs(peak) == _INFINITY:
        winner = tl.full((), _NO_TOKEN, tl.int32)
    elif temperature > 1e-37:  # a GPU may take anything smaller for zero
        top_k, top_p = tl.load(top_ks + seat), tl.load(top_ps + seat)
        if (top_k > 0) & (top_k < VOCABULARY):
            floor = _floor_keeping(top_k.to(tl.float32), row, floor, peak, None, VOCABULARY, TILE)
        if top_p < 1:
            mass, _, _ = _weigh(row, floor, peak, temperature, VOCABULARY, TILE)
            floor = _floor_keeping(top_p * mass, row, floor, peak, temperature, VOCABULARY, TILE)
        position = tl.load(positions + number).to(tl.uint64)
        key = tl.load(noise_keys + seat).to(tl.uint64, bitcast=True)
        min_p = tl.load(min_ps + seat)
        winner = _race(row, floor, peak, temperature, min_p, key, position, VOCABULARY, TILE)
    tl.store(out + number, winner)


@triton.jit
def _log_sum_exp(
    logits: tl.tensor,
    logits_stride: tl.tensor,
    out: tl.tensor,
    VOCABULARY: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    row = logits + tl.program_id(0).to(tl.int64) * logits_stride
    floor, peak, _ = _extremes(row, VOCABULARY, TILE)
    mass, _, _ = _weigh(row, floor, peak, 1.0, VOCABULARY, TILE)
    tl.store(out + tl.program_id(0), peak + tl.log(mass))


@triton.jit
def _extremes(
    row: tl.tensor, VOCABULARY: tl.constexpr, TILE: tl.constexpr
) -> "tuple[tl.tensor, tl.tensor, tl.tensor]":
    """The lowest logit that is not banned, the highest, and its token. A NaN counts as infinity."""
    lowest, highest = (
        tl.full((TILE,), _INFINITY, tl.float32),
        tl.full((TILE,), -_INFINITY, tl.float32),
    )
    best = tl.zeros((TILE,), tl.int32)
    for start in range(0, VOCABULARY, TILE):
        token = start + tl.arange(0, TILE)
        values = tl.load(row + token, token < VOCABULARY, -_INFINITY)
        values = tl.where(values == values, values, _INFINITY)
        lowest = tl.minimum(lowest, tl.where(values > -_INFINITY, values, _INFINITY))
        best, highest = tl.where(values > highest, token, best), tl.maximum(highest, values)
    peak = tl.max(highest)
    return tl.min(lowest), peak, tl.min(tl.where(highest == peak, best, VOCABULARY))


@triton.jit
def _weights(values: tl.tensor, peak: tl.tensor, temperature: tl.tensor) -> tl.tensor:
    return tl.exp((values - peak) / temperature)


@triton.jit
def _weigh(
    row: tl.tensor,
    floor: tl.tensor,
    peak: tl.tensor,
    temperature: tl.tensor,
    VOCABULARY: tl.constexpr,
    TILE: tl.constexpr,
) -> "tuple[tl.tensor, tl.tensor, tl.tensor]":
    """The mass at or above `floor`, and the nearest logit on each side of it, upper side first.

    With no temperature, every token weighs 1.
    """
    mass = tl.zeros((TILE,), tl.float32)
    above, below = tl.full((TILE,), _INFINITY, tl.float32), tl.full((TILE,), -_INFINITY, tl.float32)
    for start in range(0, VOCABULARY, TILE):
        token = start + tl.arange(0, TILE)
        values = tl.load(row + token, token < VOCABULARY, -_INFINITY)
        is_kept = values >= floor
        mass += tl.where(
            is_kept, 1.0 if temperature is None else _weights(values, peak, temperature), 0.0
        )
        above = tl.minimum(above, tl.where(is_kept, values, _INFINITY))
        below = tl.maximum(below, tl.where(is_kept, -_INFINITY, values))
    return tl.sum(mass), tl.min(above), tl.max(below)


@triton.jit
def _floor_keeping(
    wanted: tl.tensor,
    row: tl.tensor,
    low: tl.tensor,
    peak: tl.tensor,
    temperature: tl.tensor,
    VOCABULARY: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tensor:
    """The highest logit from which a mass of `wanted` is kept, by bisection rather than a sort.

    Both bounds move to logits that exist, so they meet after about a dozen passes.
    """
    high = peak
    while low < high:
        middle = 0.5 * low + 0.5 * high
        mass, above, below = _weigh(
            row, tl.where(middle > low, middle, high), peak, temperature, VOCABULARY, TILE
        )
        low, high = tl.where(mass >= wanted, above, low), tl.where(mass >= wanted, high, below)
    return low


@triton.jit
def _race(
    row: tl.tensor,
    floor: tl.tensor,
    peak: tl.tensor,
    temperature: tl.tensor,
    min_p: tl.tensor,
    key: tl.tensor,
    position: tl.tensor,
    VOCABULARY: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tensor:
    """Gumbel-max: each token arrives after an exponential time divided by its weight."""
    earliest, first = tl.full((TILE,), _INFINITY, tl.float32), tl.zeros((TILE,), tl.int32)
    for start in range(0, VOCABULARY, TILE):
        token = start + tl.arange(0, TILE)
        values = tl.load(row + token, token < VOCABULARY, -_INFINITY)
        weight = _weights(values, peak, temperature)
        arrival = _exponential_noise(key, position, token) / weight
        is_earlier = (values >= floor) & (weight >= min_p) & (arrival < earliest)
        earliest, first = (
            tl.where(is_earlier, arrival, earliest),
            tl.where(is_earlier, token, first),
        )
    return tl.min(tl.where(earliest == tl.min(earliest), first, VOCABULARY))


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
