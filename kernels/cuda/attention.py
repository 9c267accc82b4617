"""Paged flash attention, with one arithmetic for prefill and for split-KV decode.

Keys are cut by absolute position into spans, and spans into tiles. Each span gets a running
softmax of its own, and the spans are merged in order. Prefill walks a query's spans in one
program. Decode gives them to several, and merges them in a second kernel. Both use the same tile
shape and warps, so even the sums within a tile have one order. A key that a query may not see
gets a weight of exactly zero, which changes no sum.

Which sequences are split is planned on the device, once a step, from their real lengths. No grid
depends on those, so a graph serves any mix of decoding and prompts.
"""

from typing import NamedTuple

import torch
import triton
from torch import Tensor

from lockstep.kernels.cuda.attention_kernels import NO_WINDOW, attend, merge_spans, plan_attention
from lockstep.kernels.cuda.hardware import Hardware
from lockstep.kernels.cuda.launch import Launch
from lockstep.kernels.layout import BLOCK_TOKENS, Heads
from lockstep.kernels.operands import AttentionPlan, Batch

SPAN_KEYS = 512
_MOST_SPLIT_TOKENS = 64  # a longer chunk has enough tiles of its own to fill the device
_WORKSPACE_FLOATS = 2**26
_MOST_MERGING_PROGRAMS = 256  # for each head
_MOST_PROGRAMS = 65_535  # CUDA's limit, past a grid's first dimension


class _Tile(NamedTuple):
    """How attention is run for one size of head. Its shape decides the order of sums."""

    keys: int
    warps: int
    stages: int  # shared by two levels of loads, the block table's and the keys': 5 make 3 buffers
    programs: int  # for each multiprocessor: a whole number of times what one holds at once
    queries: int = 64  # pairs of a token and a head, all reading one KV head

    def heads_of(self, heads: Heads) -> int:
        return min(heads.group_size, self.queries)


def _tile(hardware: Hardware, padded_size: int) -> _Tile:
    if padded_size > 256:  # the registers hold the sums of few queries
        return _Tile(keys=16, warps=8, stages=7 if hardware.has_tma else 5, programs=1, queries=16)
    if padded_size > 128:
        return _Tile(keys=32, warps=8, stages=5 if hardware.has_tma else 3, programs=1)
    if padded_size > 64:
        return _Tile(keys=64, warps=4, stages=5 if hardware.has_tma else 3, programs=2)
    return _Tile(keys=64, warps=4, stages=5, programs=6)


class Attention:
    """Makes attention's launches. It owns split-KV's workspace, which stays in place for graphs."""

    def __init__(self, device: torch.device, hardware: Hardware) -> None:
        self._partials = torch.empty(_WORKSPACE_FLOATS, device=device)
        self._hardware = hardware

    def plan(self, heads: Heads, batch: Batch) -> tuple[AttentionPlan, Launch]:
        """The plan, and the launch that fills it in."""
        sequences = len(batch.slots) if batch.starts is None else len(batch.starts) - 1
        aligned = 4 * triton.cdiv(sequences + 1, 4)
        rows = batch.slots.new_empty(len(AttentionPlan._fields), aligned)
        plan = AttentionPlan(*rows[:, : sequences + 1])
        arguments = (
            batch.starts,
            batch.positions,
            *plan,
            sequences,
            self._workspace_entries(heads),
        )
        tile = _tile(self._hardware, _padded(heads.size))
        constants = {
            "TILE_TOKENS": tile.queries // tile.heads_of(heads),
            "MOST_SPLIT_TOKENS": _MOST_SPLIT_TOKENS if batch.last_keys is None else 0,
        }
        return plan, Launch(plan_attention, (1,), arguments, constants | _spans(heads))

    def launches(
        self,
        qkv: Tensor,
        heads: Heads,
        batch: Batch,
        cache: Tensor,
        out: Tensor,
        slopes: Tensor | None = None,
        sinks: Tensor | None = None,
        rope: tuple[Tensor, Tensor] | None = None,
    ) -> list[Launch]:
        """Decode and its merge, and then prefill, unless no sequence can need it.

        Queries that look ahead are never split.
        With `rope`, which has more of the queries and of the keys, `cache` holds latents.
        """
        assert batch.plan is not None
        plan = batch.plan
        tokens, sequences, tables = len(qkv), len(plan.starts) - 1, batch.block_tables
        tile = _tile(self._hardware, padded_size := _padded(heads.size))
        tile_heads = tile.heads_of(heads)
        head_tiles = (
            heads.key_values * triton.cdiv(heads.group_size, tile_heads) * bool(heads.queries)
        )
        rope_size = rope[0].shape[1] // max(1, heads.queries) if rope else 0
        resident = max(1, self._hardware.multiprocessors * tile.programs // max(1, head_tiles))
        most_entries = tokens * triton.cdiv(tables.shape[1] * BLOCK_TOKENS, SPAN_KEYS)
        shape = {"QUERIES": heads.queries, "SIZE": heads.size, "PADDED": padded_size}
        shape |= _spans(heads)

        def launch(programs: int, items: Tensor, partials: Tensor | None) -> Launch:
            return Launch(
                attend,
                (head_tiles, min(programs, _MOST_PROGRAMS)),
                (
                    *(qkv, qkv.stride(0), cache, *(rope or (None, None))),
                    *(slopes, sinks if partials is None else None),
                    *(batch.slots, batch.positions, batch.last_keys, tables, tables.stride(0)),
                    *(sequences, plan.starts, items, plan.entries, partials, out, out.stride(0)),
                ),
                shape
                | {
                    "KEY_VALUES": heads.key_values,
                    "GROUP_SIZE": heads.group_size,
                    "GROUP_OFFSET": heads.group_offset,
                    "ROPE": rope_size,
                    "PADDED_ROPE": _padded(rope_size),
                    "SCALE": heads.scale or heads.size**-0.5,
                    "SOFTCAP": heads.softcap,
                    "TILE_QUERIES": tile.queries,
                    "TILE_HEADS": tile_heads,
                    "TILE_KEYS": tile.keys,
                    "BLOCK_TOKENS": BLOCK_TOKENS,
                    "num_warps": tile.warps,
                    "num_stages": tile.stages,
                },
            )

        tiles = tokens // (tile.queries // tile_heads) + min(sequences, resident)
        prefill = launch(tiles, plan.prefill_tiles, None)
        if batch.last_keys is not None:
            return [prefill]
        merged = (self._partials, batch.positions, sequences, plan.starts, plan.split_tokens)
        decode = launch(min(resident, most_entries), plan.split_items, self._partials)
        merge = Launch(
            merge_spans,
            (heads.queries, min(tokens, _MOST_MERGING_PROGRAMS)),
            (*merged, plan.entries, sinks, out, out.stride(0)),
            shape | {"num_warps": 1},
        )
        may_prefill = batch.starts is not None or most_entries > self._workspace_entries(heads)
        return [decode, merge, prefill] if may_prefill else [decode, merge]

    def _workspace_entries(self, heads: Heads) -> int:
        """How many the workspace has. An entry holds what one token's heads made of one span."""
        return len(self._partials) // (max(1, heads.queries) * (_padded(heads.size) + 4))


def _padded(size: int) -> int:
    return max(16, int(triton.next_power_of_2(size)))


def _spans(heads: Heads) -> dict[str, int]:
    return {"WINDOW": heads.window or NO_WINDOW.value, "SPAN": SPAN_KEYS}
