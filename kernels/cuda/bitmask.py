"""Bans the tokens that a bitmask leaves out."""

import triton
import triton.language as tl
from torch import Tensor

from lockstep.kernels.cuda.launch import Launch

_TILE = 4096


def apply_bitmask(logits: Tensor, rows: Tensor, bitmask: Tensor) -> Launch:
    vocabulary = logits.shape[1]
    return Launch(
        _apply_bitmask,
        (triton.cdiv(vocabulary, _TILE), len(rows)),
        (logits, logits.stride(0), rows, bitmask, bitmask.stride(0)),
        {"VOCABULARY": vocabulary, "TILE": _TILE},
    )


@triton.jit
def _apply_bitmask(
    logits: tl.tensor,
    logits_stride: tl.tensor,
    rows: tl.tensor,
    bitmask: tl.tensor,
    bitmask_stride: tl.tensor,
    VOCABULARY: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    token, mask = tl.program_id(0) * TILE + tl.arange(0, TILE), tl.program_id(1).to(tl.int64)
    word = tl.load(bitmask + mask * bitmask_stride + token // 32, token < VOCABULARY, -1)
    row = logits + tl.load(rows + mask).to(tl.int64) * logits_stride
    tl.store(row + token, float("-inf"), (word >> (token % 32) & 1) == 0)
