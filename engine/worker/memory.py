"""Decides whether a model fits, and sizes the KV cache from the memory that is left."""

from bisect import bisect_left, bisect_right
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TypeVar

from lockstep.engine.config import MAX_RANKS, EngineConfig
from lockstep.engine.devices.host import Memory
from lockstep.engine.distributed.shard import Shard
from lockstep.engine.errors import StartupError
from lockstep.engine.families.spec import ModelSpec
from lockstep.engine.families.stages import most_stages
from lockstep.engine.kv_cache.layout import CacheLayout
from lockstep.engine.kv_cache.spec import Pool
from lockstep.engine.loading.precision import AS_STORED, Precision
from lockstep.kernels.layout import BLOCK_TOKENS, blocks_for

Config = TypeVar("Config", bound=EngineConfig)

_CPU_CACHE_SHARE = 0.5  # of free memory: a host has other work, and a cache in time fills up
_GPU_UTILIZATION = 0.9
_GPU_HEADROOM_BYTES = 512 * 2**20  # never given to the cache, whatever share is allowed
_GPU_OVERHEAD_BYTES = 2**30  # graphs, scratch memory and NCCL, until they can be measured
_USUAL_GPUS_PER_NODE = 8
_MOST_HOST_BLOCKS = 2**22
_LEAST_USEFUL_CACHE_TOKENS = 2048


def readable(size_bytes: float) -> str:
    return (
        f"{size_bytes / 2**30:.1f} GiB" if size_bytes >= 2**30 else f"{size_bytes / 2**20:.0f} MiB"
    )


@dataclass(frozen=True)
class Footprint:
    """What a rank needs beside its cache, and for each block of it."""

    weights_bytes: int
    step_bytes: int
    block_bytes: Mapping[Pool, int]  # one block in every layer of a pool

    def cache_bytes(self, layout: CacheLayout, blocks: int) -> int:
        sizes = layout.sizes(blocks)
        return sum(sizes[pool] * size for pool, size in self.block_bytes.items())


def cache_blocks(
    config: EngineConfig, footprint: Footprint, memory: Memory, layout: CacheLayout
) -> int:
    """The size of the first pool. `memory` is this rank's share, with only the weights loaded."""
    room = max(0, _allowance(config, memory, footprint.weights_bytes) - footprint.step_bytes)
    if config.kv_cache_share is not None:
        room *= config.kv_cache_share
    elif config.device != "cuda" and not (config.gpu_memory_utilization or config.kv_cache_tokens):
        room *= _CPU_CACHE_SHARE

    if config.kv_cache_tokens is not None:
        needed, remedy = blocks_for(config.kv_cache_tokens), "lower --kv-cache-tokens"
    elif config.max_model_len is not None:
        sizes = range(blocks_for(layout.context))
        needed = bisect_left(sizes, layout.context, key=layout.longest_sequence)
        remedy = "lower --max-model-len"
    else:
        needed, remedy = 1, "lower --max-num-seqs"
    if (needed_bytes := footprint.cache_bytes(layout, needed)) > room:
        raise StartupError(
            f"a KV cache of {needed * BLOCK_TOKENS} tokens needs "
            f"{readable(needed_bytes)}, but {readable(room)} is left "
            f"after {readable(footprint.weights_bytes)} of weights and "
            f"{readable(footprint.step_bytes)} for a step: "
            f"{remedy}, {'give --no-mtp, ' * bool(config.mtp)}or raise --gpu-memory-utilization"
        )
    if config.kv_cache_tokens is not None:
        return needed
    useful = range(1, layout.most_useful_blocks + 1)
    return bisect_right(useful, room, key=lambda blocks: footprint.cache_bytes(layout, blocks))


def host_blocks(config: EngineConfig, footprint: Footprint, layout: CacheLayout, free: int) -> int:
    """The size of the first pool's host tier. `free` is what this rank may take of the host."""
    room = (config.kv_offloading_size or 0) * 2**30 / config.world_size
    if room > free:
        raise StartupError(
            f"--kv-offloading-size gives each rank {readable(room)}, but its share of the host "
            f"has {readable(max(free, 0))} free"
        )
    sizes = range(1, _MOST_HOST_BLOCKS + 1) if room else range(0)
    return bisect_right(sizes, room, key=lambda blocks: footprint.cache_bytes(layout, blocks))


def gpu_needs(
    config: EngineConfig, spec: ModelSpec, precision: Precision = AS_STORED
) -> tuple[int, int, int]:
    """What the fullest rank needs for weights, for the least useful cache, and for a step."""
    widest = max(each.used * each.inputs for each in spec.matrices())
    row_bytes = 2 * (4 * spec.hidden_size + widest)
    logit_bytes = 3 * 4 * config.max_num_seqs * spec.vocabulary_size
    step_bytes = _GPU_OVERHEAD_BYTES + config.step_tokens * row_bytes + logit_bytes

    def needs(shard: Shard) -> tuple[int, int, int]:
        is_8_bit = config.kv_cache_dtype != "auto"
        cached = spec.cached_bytes(_least_cached_tokens(config), shard, is_8_bit=is_8_bit)
        return precision.weight_bytes(spec, shard), int(cached), step_bytes

    # A stage's first rank has the widest share.
    return max((needs(it) for it in precision.shards(spec, config) if not it.rank), key=sum)


def smallest_layout(
    config: Config, spec: ModelSpec, memory: Memory, precision: Precision, gpus_per_node: int
) -> Config | None:
    """The fewest GPUs that hold the model: some of one node, or else a stage on each of several."""
    layouts = [(size, 1) for size in range(1, gpus_per_node + 1)]
    most = min(most_stages(spec), MAX_RANKS // gpus_per_node)
    layouts += [(gpus_per_node, stages) for stages in range(2, most + 1)]
    for size, stages in layouts:
        sizes = {"tensor_parallel_size": size, "pipeline_parallel_size": stages}
        candidate = config.model_copy(update=sizes)
        if sum(gpu_needs(candidate, spec, precision)) <= _allowance(candidate, memory, 0):
            return candidate
    return None


def layout_flags(config: EngineConfig) -> str:
    stages = config.pipeline_parallel_size
    return f"--tp {config.tensor_parallel_size}" + f" --pp {stages}" * (stages > 1)


def require_fit_on_gpu(
    config: EngineConfig,
    spec: ModelSpec,
    memory: Memory,
    precision: Precision = AS_STORED,
    gpus_per_node: int = _USUAL_GPUS_PER_NODE,
) -> None:
    """Refuse, before minutes go on loading it, a model that could not run."""
    allowance, needs = _allowance(config, memory, 0), gpu_needs(config, spec, precision)
    if sum(needs) <= allowance:
        return
    weights, cache, step = map(readable, needs)
    enough = smallest_layout(config, spec, memory, precision, gpus_per_node)
    is_busy = memory.free_bytes < 0.8 * memory.total_bytes
    note = f" (other programs leave only {readable(memory.free_bytes)} free)" if is_busy else ""
    raise StartupError(
        f"at {layout_flags(config)}, each GPU needs {weights} for weights, {cache} to cache "
        f"{_least_cached_tokens(config)} tokens and about {step} for a step, but may use "
        f"{readable(max(allowance, 0))} of its {readable(memory.total_bytes)}{note}: "
        + (
            f"the smallest size that fits is {layout_flags(enough)}"
            if enough
            else "no --tp or --pp is enough; try a lower --max-model-len"
        )
    )


def _least_cached_tokens(config: EngineConfig) -> int:
    return config.kv_cache_tokens or config.max_model_len or _LEAST_USEFUL_CACHE_TOKENS


def _allowance(config: EngineConfig, memory: Memory, weights_bytes: int) -> float:
    """What a rank may take beyond the weights that it holds already."""
    on_gpu = config.device == "cuda"
    share = config.gpu_memory_utilization or (_GPU_UTILIZATION if on_gpu else 1)
    free_bytes = memory.free_bytes - (_GPU_HEADROOM_BYTES if on_gpu else 0)
    return min(free_bytes, share * memory.total_bytes - weights_bytes)


def context_length(config: EngineConfig, spec: ModelSpec) -> int:
    """The longest sequence to prepare for. A small cache may yet shorten a default."""
    if (context := config.max_model_len) is None:
        return spec.context_length
    if context > (trained_length := spec.longest_context or spec.context_length):
        raise StartupError(
            f"--max-model-len is {context}, but the model was trained for {trained_length} tokens"
        )
    layout = CacheLayout.of(spec.cache_groups(), config, context)
    if (tokens := config.kv_cache_tokens) and layout.longest_sequence(blocks_for(tokens)) < context:
        raise StartupError(
            f"--max-model-len is {context}, but the KV cache holds only {tokens} tokens"
        )
    return context
