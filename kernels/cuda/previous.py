"""Pairs each token's row with the row of the token before it, across steps."""

import triton
import triton.language as tl
from torch import Tensor

from lockstep.kernels.cuda.launch import Launch
from lockstep.kernels.layout import BLOCK_TOKENS
from lockstep.kernels.operands import Batch

_TILE = 1024


def pair_with_previous(x: Tensor, batch: Batch, state: Tensor, out: Tensor) -> list[Launch]:
    """The launches that pair each row with the one before it.

    A sixteenth row may be read in the step that writes it; a latest, before it is replaced.
    """
    (tokens, width), tables = x.shape, batch.block_tables
    arguments = (
        x,
        tokens,
        batch.slots,
        batch.positions,
        tables,
        tables.stride(0),
        state,
        state.stride(0),
        out,
    )
    constants = {"WIDTH": width, "TILE": _TILE, "BLOCK_TOKENS": BLOCK_TOKENS}
    return [
        Launch(_pair, (tokens, triton.cdiv(width, _TILE)), arguments, constants | {"PHASE": phase})
        for phase in ("keep sixteenth", "pair", "keep latest")
    ]


@triton.jit(do_not_specialize=["tokens"], do_not_specialize_on_alignment=["slots", "positions"])
def _pair(
    x: tl.tensor,
    tokens: tl.tensor,
    slots: tl.tensor,
    positions: tl.tensor,
    block_tables: tl.tensor,
    table_stride: tl.tensor,
    state: tl.tensor,
    state_stride: tl.tensor,
    out: tl.tensor,
    WIDTH: tl.constexpr,
    TILE: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr,
    PHASE: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * TILE + tl.arange(0, TILE)
    inside, rows = column < WIDTH, x + token * WIDTH + column
    slot, position = tl.load(slots + token), tl.load(positions + token)
    kept = tl.maximum(position - 1, 0) if PHASE == "pair" else position
    fills_block = kept % BLOCK_TOKENS == BLOCK_TOKENS - 1
    block = tl.load(block_tables + slot * table_stride + kept // BLOCK_TOKENS).to(tl.int64)
    entry = state + block * state_stride + tl.where(fills_block, 0, WIDTH) + column

    if PHASE == "pair":
        if position == 0:
            previous = tl.zeros((TILE,), x.dtype.element_ty)
        elif tl.load(slots + token - 1, token > 0, -1) == slot:
            previous = tl.load(rows - WIDTH, inside, 0.0)
        else:
            previous = tl.load(entry, inside, 0.0)
        tl.store(out + token * 2 * WIDTH + column, previous, inside)
        tl.store(out + token * 2 * WIDTH + WIDTH + column, tl.load(rows, inside), inside)
    else:
        is_latest = tl.load(slots + token + 1, token + 1 < tokens, -1) != slot
        if fills_block if PHASE == "keep sixteenth" else is_latest & (fills_block == 0):
            tl.store(entry, tl.load(rows, inside), inside)
