"""Device functions that several kernels share."""

import triton
import triton.language as tl
from torch import Tensor

_SEARCH_TILE = tl.constexpr(128)


def share_of(x: Tensor) -> int | None:
    """The columns in each rank's part of a rank-major matrix, or None for a row-major one."""
    return x.shape[2] if x.dim() == 3 else None


def strides_of(x: Tensor) -> tuple[int, int]:
    """From one row to the next, and from one rank's part to the next."""
    return x.stride(-2), x.stride(0) if x.dim() == 3 else 0


@triton.jit
def column_offset(column: tl.tensor, rank_stride: tl.tensor, SHARE: tl.constexpr) -> tl.tensor:
    """Where a column lies, from the start of its row. See `share_of` and `strides_of`."""
    if SHARE is not None:
        column = (column // SHARE).to(tl.int64) * rank_stride + column % SHARE
    return column


@triton.jit
def locate(offsets: tl.tensor, count: tl.tensor, item: tl.tensor) -> "tuple[tl.tensor, tl.tensor]":
    """The owner of `item`, and which of its items that is, given `count + 1` prefix sums from 0."""
    passed = tl.zeros((_SEARCH_TILE,), tl.int32)
    for start in range(1, count, _SEARCH_TILE):
        index = start + tl.arange(0, _SEARCH_TILE)
        passed += (tl.load(offsets + index, index < count, item + 1) <= item).to(tl.int32)
    owner = tl.sum(passed)
    return owner, item - tl.load(offsets + owner)


@triton.jit
def is_last_to_arrive(counter: tl.tensor, programs: tl.tensor) -> tl.tensor:
    """True in one of the `programs` that share `counter`, which it leaves at zero again.

    That program may then `load_fresh` whatever the others stored before they arrived.
    """
    tl.debug_barrier()  # every thread's part is stored before one thread says so
    is_last = tl.atomic_add(counter, 1, sem="acq_rel") == programs - 1
    tl.store(counter, 0, is_last)
    return is_last


@triton.jit
def load_fresh(pointer: tl.tensor, mask: tl.tensor, other: tl.tensor) -> tl.tensor:
    """A load from L2, since L1 does not see what other programs of this launch have stored."""
    return tl.load(pointer, mask, other, cache_modifier=".cg")


@triton.jit
def await_dot(sums: tl.tensor) -> tl.tensor:
    """Makes a loop wait for its `dot`. Call it whenever the left operand was computed, not loaded.

    Hopper's `wgmma` goes on reading that operand's registers after it is issued, and Triton 3.6
    lets the next iteration overwrite them (triton-lang/triton#9433). Using the sums forces a wait.
    """
    return sums + 0.0


@triton.jit
def widen_fp8(codes: tl.tensor) -> tl.tensor:
    """E4M3 bytes as float32, which sm_80 has no instruction for.

    An exponent and a fraction, moved into a half, read as that number over 256.
    """
    halves = (codes.to(tl.int8, bitcast=True).to(tl.int16) << 7) & ~0x4000
    return halves.to(tl.float16, bitcast=True).to(tl.float32) * 256
