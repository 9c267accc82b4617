"""Starts one rank: loads its shard, joins its group and agrees on a cache with the others."""

from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import torch

from lockstep.engine.checkpoint.metadata import Checkpoint
from lockstep.engine.checkpoint.random_tensors import RandomTensors
from lockstep.engine.checkpoint.tensors import TensorFiles, TensorSource
from lockstep.engine.config import EngineConfig
from lockstep.engine.core.loop import Engine
from lockstep.engine.devices.choice import (
    NARROW_TYPES,
    choose_cache_type,
    choose_kernels,
    open_device,
)
from lockstep.engine.devices.device import Device, Gpu
from lockstep.engine.devices.host import Memory
from lockstep.engine.distributed.channel import Channel
from lockstep.engine.distributed.formation import form_group
from lockstep.engine.distributed.startup import start_together
from lockstep.engine.distributed.torch_group import abort_collectives
from lockstep.engine.kv_cache.manager import KVCacheManager
from lockstep.engine.limits import ModelLimits
from lockstep.engine.loading.loader import WeightLoader
from lockstep.engine.loading.precision import Precision
from lockstep.engine.loading.reader import Reader
from lockstep.engine.model.decoder import Decoder
from lockstep.engine.sampling.sampler import Sampler
from lockstep.engine.scheduling.scheduler import Scheduler
from lockstep.engine.speculation.startup import choose_proposers, open_draft
from lockstep.engine.worker.commands import ExecuteModel, Shutdown, receive_command, send_command
from lockstep.engine.worker.executor import Executor
from lockstep.engine.worker.memory import (
    Footprint,
    cache_blocks,
    context_length,
    readable,
    require_fit_on_gpu,
)
from lockstep.engine.worker.model_runner import ModelRunner
from lockstep.engine.worker.warm_up import warm_up
from lockstep.kernels.interface import Kernels
from lockstep.kernels.layout import BLOCK_TOKENS


@dataclass(frozen=True)
class Rank:
    """A rank that has started. Rank 0 calls `lead`, and the others `follow`."""

    config: EngineConfig
    checkpoint: Checkpoint
    channel: Channel
    runner: ModelRunner
    sampler: Sampler
    limits: ModelLimits
    cache_blocks: int
    draft_runner: ModelRunner | None  # only on the leader

    @property
    def description(self) -> str:
        decoder = self.runner.decoder
        return (
            f"kernels: {decoder.kernels.description}{', eager' * self.runner.is_eager}; "
            f"collectives: {decoder.group.description}; "
            f"weights: {readable(decoder.weight_bytes)}; "
            f"KV cache: {self.cache_blocks * BLOCK_TOKENS:,} tokens in "
            f"{readable(self.runner.cache.size_bytes)}; "
            f"context: {self.limits.max_model_len:,} tokens"
        )

    def lead(self) -> Engine:
        cache = KVCacheManager(self.runner.cache_groups, self.cache_blocks)
        return Engine(
            Scheduler(self.config, self.limits, cache),
            Executor(self.runner, self.sampler, self.channel, self.draft_runner),
            choose_proposers(self.config, self.runner, self.draft_runner),
        )

    @torch.inference_mode()
    def follow(self) -> None:
        """Do the leader's work for as long as there is a leader."""
        self.runner.device.activate()
        while isinstance(command := receive_command(self.channel), ExecuteModel):
            for _ in self.runner.run(command, history=None):
                pass
        self.leave()

    def leave(self) -> None:
        """Leave a working group. The leader first dismisses the others."""
        if self.channel.rank == 0:
            with suppress(OSError):
                send_command(self.channel, Shutdown())
        self.channel.close()
        self.runner.leave_group()

    def abort(self) -> None:
        """Leave a broken group, in which a collective may be waiting for ever."""
        self.channel.interrupt()
        if self.channel.size > 1:
            abort_collectives()


def start_rank(
    config: EngineConfig, channel: Channel, ranks_on_host: int = 1, gpu_index: int = 0
) -> Rank:
    """Load a shard, join the group and allocate the cache.

    All ranks call this together. The CPU ranks on a host, of any group, divide it among them.
    """
    load = partial(_load, config, channel, ranks_on_host, gpu_index)
    return start_together(channel, load, partial(_join, config, channel))


class _Loaded(NamedTuple):
    checkpoint: Checkpoint
    context: int
    device: Device
    untouched: Memory  # the device's, before loading
    decoder: Decoder
    draft_decoder: Decoder | None


def _load(config: EngineConfig, channel: Channel, ranks_on_host: int, gpu_index: int) -> _Loaded:
    checkpoint = Checkpoint.fetch(
        config.model, config.revision, config.tokenizer, weights=config.load_format != "dummy"
    )
    spec = checkpoint.spec
    context = context_length(config, spec.context_length, spec.longest_context)
    draft = open_draft(config, checkpoint) if channel.rank == 0 else None
    device = open_device(config, gpu_index, ranks_on_host)
    untouched = device.memory()
    decoder = _load_decoder(config, checkpoint, channel, device, context)
    draft_decoder = (
        _load_decoder(config, draft, Channel(), device, context, decoder.kernels) if draft else None
    )
    return _Loaded(checkpoint, context, device, untouched, decoder, draft_decoder)


def _join(config: EngineConfig, channel: Channel, loaded: _Loaded) -> Rank:
    checkpoint, context, device, untouched, decoder, draft_decoder = loaded
    device.activate()
    memory = device.memory()
    decoder.group = form_group(config, channel, decoder.kernels)

    limits = ModelLimits(checkpoint.spec.vocabulary_size, context, checkpoint.end_tokens)
    cache_type = choose_cache_type(config, decoder.kernels)
    runner = ModelRunner(decoder, device, config, context)
    draft_runner = ModelRunner(draft_decoder, device, config, context) if draft_decoder else None
    runners = [runner, draft_runner] if draft_runner else [runner]
    sampler = Sampler(decoder.kernels, device, limits, config.max_num_seqs, checkpoint.tokenizer)
    for each in runners:
        each.allocate_cache(0, cache_type)
    loaded_bytes = sum(each.decoder.weight_bytes for each in runners)
    step_bytes = sum(each.size_bytes for each in runners) + sampler.size_bytes
    if isinstance(device, Gpu):
        # Measuring also finds graphs, kernel code, scratch memory, temporaries and NCCL's own.
        for each in runners:
            warm_up(each, sampler, config, context)
        loaded_bytes = untouched.free_bytes - memory.free_bytes
        step_bytes = memory.free_bytes - device.memory().free_bytes

    footprint = Footprint(loaded_bytes, step_bytes, sum(each.cache.size_bytes for each in runners))
    blocks = min(channel.all_gather_object(cache_blocks(config, footprint, memory, context)))
    for each in runners:
        each.allocate_cache(blocks, cache_type)
    limits = replace(limits, max_model_len=min(context, blocks * BLOCK_TOKENS))
    return Rank(config, checkpoint, channel, runner, sampler, limits, blocks, draft_runner)


def _load_decoder(
    config: EngineConfig,
    checkpoint: Checkpoint,
    channel: Channel,
    device: Device,
    context: int,
    kernels: Kernels | None = None,
) -> Decoder:
    spec, precision = checkpoint.spec, Precision.of(config.quantization, checkpoint.quantisation)
    if isinstance(device, Gpu):
        require_fit_on_gpu(config, spec, device.memory(), precision)
    is_random = config.load_format == "dummy"
    source: TensorSource = (
        RandomTensors(device.torch)
        if is_random
        else TensorFiles(checkpoint.folder, checkpoint.format.tensors())
    )
    kernels = kernels or choose_kernels(
        config, device, source.stored_type(f"{spec.embedding.name}.weight")
    )
    shard = precision.shard(spec, channel.rank, channel.size, exact=config.exact)
    # Widening is exact and happens in registers, so float32 leaves weights as they are stored.
    reader = Reader(source, precision, NARROW_TYPES.get(config.dtype), kernels.device)
    decoder = Decoder(spec, WeightLoader(reader, kernels, shard, spec.hidden_size, context))
    if isinstance(device, Gpu):
        torch.cuda.empty_cache()  # what loading used on the way
    return decoder
