"""Starts one rank: joins its group, loads its shard and agrees on a cache with the others."""

import math
import socket
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

import torch

from lockstep.engine import host
from lockstep.engine.checkpoint.locate import locate
from lockstep.engine.checkpoint.metadata import Checkpoint
from lockstep.engine.checkpoint.tensors import TensorFiles
from lockstep.engine.config import EngineConfig
from lockstep.engine.errors import StartupError
from lockstep.engine.executor import Executor
from lockstep.engine.group import DistributedGroup, RankGroup
from lockstep.engine.limits import ModelLimits
from lockstep.engine.loop import Engine
from lockstep.engine.memory import Footprint, cache_blocks, context_length, readable
from lockstep.engine.model.decoder import Decoder
from lockstep.engine.model.shard import Shard
from lockstep.engine.model.weights import load_weights
from lockstep.engine.rendezvous import Membership
from lockstep.engine.runner import Runner
from lockstep.engine.sampler import Sampler
from lockstep.engine.scheduling.scheduler import Scheduler
from lockstep.kernels.cpu.kernels import CpuKernels
from lockstep.kernels.interface import Kernels
from lockstep.kernels.layout import BLOCK_TOKENS
from lockstep.kernels.reference import ReferenceKernels

Result = TypeVar("Result")

_NARROW_TYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16}


@dataclass(frozen=True)
class Rank:
    """Rank 0 calls `lead`, and the others `follow`."""

    config: EngineConfig
    checkpoint: Checkpoint
    runner: Runner
    limits: ModelLimits
    cache_blocks: int

    @property
    def description(self) -> str:
        decoder = self.runner.decoder
        return (
            f"kernels: {decoder.kernels.description}; "
            f"weights: {readable(decoder.weights.size_bytes)}; "
            f"KV cache: {self.cache_blocks * BLOCK_TOKENS:,} tokens in "
            f"{readable(self.runner.cache.nbytes)}; context: {self.limits.max_model_len:,} tokens"
        )

    def lead(self) -> Engine:
        kernels, seats = self.runner.decoder.kernels, self.config.max_num_seqs
        sampler = Sampler(kernels, self.limits, seats, self.checkpoint.tokenizer.token_count)
        scheduler = Scheduler(self.config, self.limits, self.cache_blocks)
        return Engine(scheduler, Executor(self.runner, sampler), self.limits)

    def follow(self) -> None:
        with torch.inference_mode():
            self.runner.follow()
        self.runner.decoder.group.leave()


def start_rank(
    config: EngineConfig,
    membership: Membership | None = None,
    listener: socket.socket | None = None,
) -> Rank:
    """All ranks of a group call this together. `listener` is the leader's, from `rendezvous`."""
    membership = membership or Membership()
    size = config.tensor_parallel_size
    group = DistributedGroup(membership, size, listener) if size > 1 else RankGroup()
    try:
        return _prepare(config, group, membership.ranks_on_host)
    except StartupError:
        group.leave()
        raise


def _prepare(config: EngineConfig, group: RankGroup, sharers: int) -> Rank:
    checkpoint = _together(group, lambda: Checkpoint.open(locate(config.model, config.revision)))
    spec = checkpoint.spec
    context = context_length(config, spec.context_length)
    decoder = _together(group, lambda: _load_decoder(config, checkpoint, group, context, sharers))
    runner = Runner(decoder, config, context)

    cache_type = _NARROW_TYPES.get(config.dtype, torch.float32)
    block_shape = decoder.kernels.cache_block_shape(decoder.shard.heads)
    # The sampler holds each seat's tokens, and at times two copies of the logits.
    sampler_bytes = 4 * config.max_num_seqs * (context + 2 * spec.vocabulary_size)
    footprint = Footprint(
        weights_bytes=decoder.weights.size_bytes,
        step_bytes=runner.size_bytes + sampler_bytes,
        block_bytes=spec.layers * math.prod(block_shape) * cache_type.itemsize,
    )
    memory = host.Memory(*(size_bytes // sharers for size_bytes in host.memory()))
    blocks = min(
        group.collect(_together(group, lambda: cache_blocks(config, footprint, memory, context)))
    )
    runner.cache = torch.empty(spec.layers, blocks, *block_shape, dtype=cache_type)

    max_model_len = min(context, blocks * BLOCK_TOKENS)
    limits = ModelLimits(spec.vocabulary_size, max_model_len, checkpoint.end_tokens)
    return Rank(config, checkpoint, runner, limits, blocks)


def _together(group: RankGroup, attempt: Callable[[], Result]) -> Result:
    """If one rank is refused, all raise its error: broken sockets would hide the cause."""
    try:
        result = attempt()
    except StartupError as error:
        group.collect(error)
        raise
    for refusal in filter(None, group.collect(None)):
        raise refusal
    return result


def _load_decoder(
    config: EngineConfig, checkpoint: Checkpoint, group: RankGroup, context: int, sharers: int
) -> Decoder:
    spec = checkpoint.spec
    kernels = _choose_kernels(config, threads=config.threads or max(1, host.cores() // sharers))
    shard = Shard.of(spec, group.rank, group.size)
    # Widening is exact and happens in registers, so float32 leaves the weights as they are stored.
    weight_type = _NARROW_TYPES.get(config.dtype)
    weights = load_weights(TensorFiles(checkpoint.folder), spec, shard, kernels, weight_type)
    rotations = torch.from_numpy(spec.rope.rotations(spec.head_size, context))
    return Decoder(spec, shard, weights, rotations.to(kernels.device), kernels, group)


def _choose_kernels(config: EngineConfig, threads: int) -> Kernels:
    if config.kernels == "reference":
        torch.set_num_threads(threads)
        return ReferenceKernels()
    torch.set_num_threads(1)  # its idle threads would spin on the kernels' cores
    try:
        return CpuKernels(threads, None if config.kernels == "auto" else config.kernels)
    except ValueError as error:
        raise StartupError(str(error)) from error
