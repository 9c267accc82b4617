"""Starts one rank: joins its group, loads its shard and agrees on a cache with the others."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass

import torch

from lockstep.engine import host
from lockstep.engine.checkpoint.locate import locate
from lockstep.engine.checkpoint.metadata import Checkpoint
from lockstep.engine.checkpoint.tensors import TensorFiles
from lockstep.engine.config import EngineConfig
from lockstep.engine.errors import StartupError
from lockstep.engine.executor import Executor
from lockstep.engine.limits import ModelLimits
from lockstep.engine.loop import Engine
from lockstep.engine.memory import Footprint, cache_blocks, context_length, readable
from lockstep.engine.model.decoder import Decoder
from lockstep.engine.model.shard import Shard
from lockstep.engine.model.weights import load_weights
from lockstep.engine.parallel.channel import Channel
from lockstep.engine.parallel.distributed import DistributedGroup
from lockstep.engine.parallel.group import RankGroup
from lockstep.engine.parallel.shared_memory import SharedMemoryGroup, open_segment
from lockstep.engine.runner import Runner
from lockstep.engine.sampler import Sampler
from lockstep.engine.scheduling.scheduler import Scheduler
from lockstep.kernels.cpu.kernels import CpuKernels
from lockstep.kernels.interface import Kernels
from lockstep.kernels.layout import BLOCK_TOKENS
from lockstep.kernels.reference import ReferenceKernels

_NARROW_TYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16}


@dataclass(frozen=True)
class Rank:
    """Rank 0 calls `lead`, and the others `follow`."""

    config: EngineConfig
    checkpoint: Checkpoint
    channel: Channel
    runner: Runner
    limits: ModelLimits
    cache_blocks: int

    @property
    def description(self) -> str:
        decoder = self.runner.decoder
        return (
            f"kernels: {decoder.kernels.description}; collectives: {decoder.group.description}; "
            f"weights: {readable(decoder.weights.size_bytes)}; "
            f"KV cache: {self.cache_blocks * BLOCK_TOKENS:,} tokens in "
            f"{readable(self.runner.cache.nbytes)}; context: {self.limits.max_model_len:,} tokens"
        )

    def lead(self) -> Engine:
        kernels, seats = self.runner.decoder.kernels, self.config.max_num_seqs
        sampler = Sampler(kernels, self.limits, seats, self.checkpoint.tokenizer.token_count)
        scheduler = Scheduler(self.config, self.limits, self.cache_blocks)
        return Engine(scheduler, Executor(self.runner, sampler, self.channel), self.limits)

    @torch.inference_mode()
    def follow(self) -> None:
        """Do the leader's work for as long as there is a leader."""
        with suppress(EOFError):
            while True:
                for _ in self.runner.run(self.channel.announce(), history=None):
                    pass
        self.runner.decoder.group.leave()


def start_rank(config: EngineConfig, channel: Channel, ranks_on_host: int = 1) -> Rank:
    """All ranks call this together. The ranks on a host, of any group, divide it among them."""
    threads = config.threads or max(1, host.cores() // ranks_on_host)
    with _together(channel):
        checkpoint = Checkpoint.open(locate(config.model, config.revision))
        spec = checkpoint.spec
        context = context_length(config, spec.context_length)
        kernels = _choose_kernels(config, threads)
        shard = Shard.of(spec, channel.rank, channel.size)
        # Widening is exact and happens in registers, so float32 leaves weights as they are stored.
        narrow_type = _NARROW_TYPES.get(config.dtype)
        weights = load_weights(TensorFiles(checkpoint.folder), spec, shard, kernels, narrow_type)

    rotations = torch.from_numpy(spec.rope.rotations(spec.head_size, context)).to(kernels.device)
    group = _form_group(config, channel, kernels)
    runner = Runner(Decoder(spec, shard, weights, rotations, kernels, group), config, context)

    cache_type = narrow_type or torch.float32
    block_shape = kernels.cache_block_shape(shard.heads)
    # The sampler holds each seat's tokens, and at times two copies of the logits.
    sampler_bytes = 4 * config.max_num_seqs * (context + 2 * spec.vocabulary_size)
    footprint = Footprint(
        weights_bytes=weights.size_bytes,
        step_bytes=runner.size_bytes + sampler_bytes,
        block_bytes=spec.layers * math.prod(block_shape) * cache_type.itemsize,
    )
    memory = host.Memory(*(size_bytes // ranks_on_host for size_bytes in host.memory()))
    with _together(channel, on_refusal=group.leave):
        blocks = cache_blocks(config, footprint, memory, context)
    blocks = min(channel.collect(blocks))
    runner.cache = torch.empty(spec.layers, blocks, *block_shape, dtype=cache_type)

    max_model_len = min(context, blocks * BLOCK_TOKENS)
    limits = ModelLimits(spec.vocabulary_size, max_model_len, checkpoint.end_tokens)
    return Rank(config, checkpoint, channel, runner, limits, blocks)


@contextmanager
def _together(channel: Channel, on_refusal: Callable[[], None] = lambda: None) -> Iterator[None]:
    """If one rank is refused, all raise its error: broken sockets would hide the cause."""
    refusal = None
    try:
        yield
    except StartupError as error:
        refusal = error
    if refusals := [error for error in channel.collect(refusal) if error]:
        on_refusal()
        raise refusals[0]


def _form_group(config: EngineConfig, channel: Channel, kernels: Kernels) -> RankGroup:
    if channel.size == 1:
        return RankGroup()
    if isinstance(kernels, CpuKernels) and config.shared_memory:
        segment = open_segment(channel)
        if segment is not None:
            return SharedMemoryGroup(channel, kernels, segment)
    return DistributedGroup(channel)


def _choose_kernels(config: EngineConfig, threads: int) -> Kernels:
    if config.kernels == "reference":
        torch.set_num_threads(threads)
        return ReferenceKernels()
    torch.set_num_threads(1)  # its idle threads would spin on the kernels' cores
    try:
        return CpuKernels(threads, None if config.kernels == "auto" else config.kernels)
    except ValueError as error:
        raise StartupError(str(error)) from error
