"""Which part of a cache block each rank holds, and so what must pass between two layouts."""

from collections.abc import Iterator
from typing import NamedTuple

from torch import Tensor

from lockstep.engine.distributed.shard import Shard
from lockstep.engine.families.blocks.attention import AttentionSpec
from lockstep.engine.families.blocks.block import BlockSpec
from lockstep.engine.families.blocks.linear_attention import LinearAttentionSpec
from lockstep.engine.families.spec import ModelSpec
from lockstep.kernels.layout import CONV_TAPS

_ON_EVERY_RANK = range(1)


class Piece(NamedTuple):
    """Some heads of one part of one block's cache, on their way from one rank to another."""

    block: tuple[int, int]  # its layer, and its place there
    part: int
    sender: int
    receiver: int
    sent: list[int]  # the heads, as each of the two numbers them
    received: list[int]


def pieces_between(spec: ModelSpec, senders: list[Shard], receivers: list[Shard]) -> list[Piece]:
    """Every head that a receiver needs, once. Senders that have the same head share the work."""
    pieces, held = [], [dict(_held_heads(spec, shard)) for shard in senders]
    for receiver, shard in enumerate(receivers):
        turns = [(receiver + offset) % len(senders) for offset in range(len(senders))]
        for (block, part), needed in _held_heads(spec, shard):
            missing = set(needed)
            for sender in turns:
                has = held[sender].get((block, part), range(0))
                if heads := sorted(missing.intersection(has)):
                    missing.difference_update(heads)
                    numbers = list(map(has.index, heads)), list(map(needed.index, heads))
                    pieces.append(Piece(block, part, sender, receiver, *numbers))
    return pieces


def parts_of(block: BlockSpec, shard: Shard, caches: list[Tensor], head_axis: int) -> list[Tensor]:
    """Views `[blocks, heads, ...]` of a block's `caches`, in the order of `_heads_of_parts`."""
    if isinstance(block, LinearAttentionSpec):
        (convolution, state), heads = caches, block.heads(shard)
        shapes = [(heads.keys, heads.key_size)] * 2 + [(heads.values, heads.value_size)]
        taps = convolution.unflatten(1, (CONV_TAPS - 1, heads.qkv_width))
        qkv = taps.split_with_sizes([count * size for count, size in shapes], dim=2)
        return [
            *(it.unflatten(2, shape).movedim(2, 1) for it, shape in zip(qkv, shapes, strict=True)),
            state.unflatten(1, (heads.values, heads.key_size * heads.value_size)),
        ]
    by_head = isinstance(block, AttentionSpec)
    return [
        cache.movedim(1 + head_axis, 1) if by_head and not place else cache[:, None]
        for place, cache in enumerate(caches)
    ]


def _heads_of_parts(block: BlockSpec, shard: Shard) -> list[range]:
    if isinstance(block, LinearAttentionSpec):
        keys = shard.key_heads(block.value_heads, block.key_heads)
        values = range(block.value_heads)[shard.heads(block.value_heads, 1).mine]
        return [keys, keys, values, values]
    parts = [_ON_EVERY_RANK] * len(block.caches(shard))
    if parts and isinstance(block, AttentionSpec):
        parts[0] = shard.key_heads(block.query_heads, block.key_value_heads)
    return parts


def _held_heads(
    spec: ModelSpec, shard: Shard
) -> Iterator[tuple[tuple[tuple[int, int], int], range]]:
    for number, layer in spec.layers_of(shard).items():
        for place, block in enumerate(layer.blocks):
            for part, heads in enumerate(_heads_of_parts(block, shard)):
                yield ((number, place), part), heads
