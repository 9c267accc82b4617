"""Cuts a model into pipeline stages of even cost, and gives each rank its shard."""

from dataclasses import replace
from itertools import accumulate, pairwise

from lockstep.engine.distributed.shard import WHOLE, Shard, Stage
from lockstep.engine.errors import StartupError
from lockstep.engine.families.blocks.attention import AttentionSpec
from lockstep.engine.families.spec import LayerSpec, ModelSpec


def shards_of(
    spec: ModelSpec, size: int, stages: int = 1, whole_experts: bool = False, exact: bool = True
) -> list[Shard]:
    """By rank. The last stage comes first, since the leader must have the logits."""
    return [
        replace(
            spec.shard(rank, size, exact), stage=stage, has_whole_experts=whole_experts and size > 1
        )
        for stage in reversed(cut_into_stages(spec, stages))
        for rank in range(size)
    ]


def most_stages(spec: ModelSpec) -> int:
    return len(_possible_starts(spec))


def cut_into_stages(spec: ModelSpec, count: int) -> list[Stage]:
    """The cuts with the least sum of squared costs. A layer's cost is its number of weights."""
    if count == 1:
        return [Stage()]
    starts, layers = _possible_starts(spec), len(spec.layers)
    if count > len(starts):
        reason = ", and those that share a cache must stay together" * (len(starts) < layers)
        raise StartupError(
            f"--pp is {count}, but the model has {layers} layers{reason}: "
            f"at most --pp {len(starts)} would fit"
        )
    costs = [_weights(layer, spec.hidden_size) for layer in spec.layers]
    head = spec.vocabulary_size * spec.hidden_size if spec.output_head else 0
    costs[-1] += head * 3 // 4  # less than its weight, as a prompt's tokens need no logits
    before = [0, *accumulate(costs)]

    # For each place where the stages so far could end: their least sum, and their edges.
    best: dict[int, tuple[int, tuple[int, ...]]] = {0: (0, (0,))}
    for _ in range(count):
        best = {
            stop: min(
                (total + (before[stop] - before[start]) ** 2, (*edges, stop))
                for start, (total, edges) in best.items()
                if start < stop
            )
            for stop in [*starts, layers]
            if stop > min(best)
        }
    _, edges = best[layers]
    return [Stage(start, stop if stop < layers else None) for start, stop in pairwise(edges)]


def _possible_starts(spec: ModelSpec) -> list[int]:
    """The layers that may begin a stage: from there on, none reads an earlier one's cache."""
    tied = {
        between
        for number, layer in enumerate(spec.layers)
        for block in layer.blocks
        if isinstance(block, AttentionSpec) and block.cache_of_layer is not None
        for between in range(block.cache_of_layer + 1, number + 1)
    }
    return [number for number in range(len(spec.layers)) if number not in tied]


def _weights(layer: LayerSpec, hidden_size: int) -> int:
    return sum(each.size for block in layer.blocks for each in block.matrices(hidden_size, WHOLE))
