"""Sizes the KV cache from the memory that the weights and the largest step leave."""

from dataclasses import dataclass

from lockstep.engine.config import EngineConfig
from lockstep.engine.errors import StartupError
from lockstep.engine.host import Memory
from lockstep.kernels.layout import BLOCK_TOKENS, blocks_for

_CPU_CACHE_SHARE = 0.5  # of free memory: a host has other work, and a cache in time fills up


def readable(size_bytes: float) -> str:
    return (
        f"{size_bytes / 2**30:.1f} GiB" if size_bytes >= 2**30 else f"{size_bytes / 2**20:.0f} MiB"
    )


@dataclass(frozen=True)
class Footprint:
    weights_bytes: int
    step_bytes: int
    block_bytes: int  # one block in every layer


def cache_blocks(config: EngineConfig, footprint: Footprint, memory: Memory, context: int) -> int:
    """`memory` is this rank's share, measured with the weights loaded."""
    room: float = memory.free_bytes - footprint.step_bytes
    if config.gpu_memory_utilization is not None:
        allowance = config.gpu_memory_utilization * memory.total_bytes
        room = min(room, allowance - footprint.weights_bytes - footprint.step_bytes)
    elif config.kv_cache_tokens is None:
        room *= _CPU_CACHE_SHARE
    fitting = int(max(room, 0) // max(footprint.block_bytes, 1))

    if config.kv_cache_tokens is not None:
        needed, remedy = blocks_for(config.kv_cache_tokens), "lower --kv-cache-tokens"
    elif config.max_model_len is not None:
        needed, remedy = blocks_for(config.max_model_len), "lower --max-model-len"
    else:
        needed, remedy = 1, "free some memory"
    if fitting < needed:
        raise StartupError(
            f"a KV cache of {needed * BLOCK_TOKENS} tokens needs "
            f"{readable(needed * footprint.block_bytes)}, but {readable(max(room, 0))} is left "
            f"after {readable(footprint.weights_bytes)} of weights and "
            f"{readable(footprint.step_bytes)} for a step: {remedy}, or allow more memory"
        )
    if config.kv_cache_tokens is not None:
        return needed
    return min(fitting, config.max_num_seqs * blocks_for(context))


def context_length(config: EngineConfig, trained_length: int) -> int:
    """The longest sequence to prepare for. A small cache may yet shorten a default."""
    if config.max_model_len is None:
        return trained_length
    if config.max_model_len > trained_length:
        raise StartupError(
            f"--max-model-len is {config.max_model_len}, "
            f"but the model was trained for {trained_length} tokens"
        )
    if config.kv_cache_tokens is not None and config.max_model_len > config.kv_cache_tokens:
        raise StartupError(
            f"--max-model-len is {config.max_model_len}, "
            f"but the KV cache holds only {config.kv_cache_tokens} tokens"
        )
    return config.max_model_len
