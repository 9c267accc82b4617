"""Repetition, presence and frequency penalties, counted afresh from each row's history."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from lockstep.kernels.cuda.launch import Launch
from lockstep.kernels.operands import SamplingTable

_TILE = 1024


def penalise(
    logits: Tensor, slots: Tensor, positions: Tensor, table: SamplingTable
) -> list[Launch]:
    rows, vocabulary = logits.shape
    # Bit 0 says that the prompt holds a token, and the bits above count it in the reply.
    tallies = torch.zeros(rows, vocabulary, dtype=torch.int32, device=logits.device)
    history = (table.history, table.history.stride(0), table.prompt_length)
    penalties = (table.repetition_penalty, table.presence_penalty, table.frequency_penalty)
    constants = {"VOCABULARY": vocabulary, "TILE": _TILE}
    return [
        Launch(_tally, (rows,), (slots, positions, *history, tallies), constants),
        Launch(
            _apply,
            (rows, triton.cdiv(vocabulary, _TILE)),
            (logits, logits.stride(0), slots, *penalties, tallies),
            constants,
        ),
    ]


@triton.jit(do_not_specialize_on_alignment=["slots", "positions"])
def _tally(
    slots: tl.tensor,
    positions: tl.tensor,
    history: tl.tensor,
    history_stride: tl.tensor,
    prompt_lengths: tl.tensor,
    tallies: tl.tensor,
    VOCABULARY: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    slot, length = tl.load(slots + row).to(tl.int64), tl.load(positions + row) + 1
    prompt_length = tl.load(prompt_lengths + slot)
    for start in range(0, length, TILE):
        position = start + tl.arange(0, TILE)
        token = tl.load(history + slot * history_stride + position, position < length, -1)
        is_token = (token >= 0) & (token < VOCABULARY)
        entries, one = tallies + row * VOCABULARY + token, tl.full((TILE,), 1, tl.int32)
        tl.atomic_or(entries, one, is_token & (position < prompt_length), sem="relaxed")
        tl.atomic_add(entries, 2 * one, is_token & (position >= prompt_length), sem="relaxed")


@triton.jit(do_not_specialize_on_alignment=["slots"])
def _apply(
    logits: tl.tensor,
    logits_stride: tl.tensor,
    slots: tl.tensor,
    repetition_penalties: tl.tensor,
    presence_penalties: tl.tensor,
    frequency_penalties: tl.tensor,
    tallies: tl.tensor,
    VOCABULARY: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    slot = tl.load(slots + row)
    token = tl.program_id(1) * TILE + tl.arange(0, TILE)
    tally = tl.load(tallies + row * VOCABULARY + token, token < VOCABULARY, 0)
    entries = logits + row * logits_stride + token
    values = tl.load(entries, tally > 0, 0.0)
    repetition = tl.load(repetition_penalties + slot)
    # Correctly rounded, so that a penalty of 1 leaves alone the rows that asked for none.
    values = tl.where(values > 0, tl.div_rn(values, repetition), values * repetition)
    times = (tally >> 1).to(tl.float32)
    penalty = tl.load(frequency_penalties + slot) * times + tl.load(presence_penalties + slot)
    tl.store(entries, tl.where(times > 0, values - penalty, values), tally > 0)
