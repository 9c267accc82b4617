"""Starts one rank: loads its shard, joins its group and agrees on a cache with the others."""

import logging
from collections import Counter
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from lockstep.engine.checkpoint.draft import DraftSource, open_draft, with_speculation_settled
from lockstep.engine.checkpoint.metadata import Checkpoint
from lockstep.engine.config import EngineConfig
from lockstep.engine.core.rank import Rank
from lockstep.engine.core.weights import (
    adapter_room,
    agree_on_weights,
    load_draft,
    load_model,
    load_tower,
)
from lockstep.engine.devices import host
from lockstep.engine.devices.choice import (
    choose_cache_type,
    open_device,
)
from lockstep.engine.devices.device import Device, Gpu
from lockstep.engine.devices.host import Memory
from lockstep.engine.distributed.channel import Channel
from lockstep.engine.distributed.formation import form_group
from lockstep.engine.distributed.shard import Shard
from lockstep.engine.distributed.startup import start_together
from lockstep.engine.errors import StartupError
from lockstep.engine.kv_cache.layout import CacheLayout
from lockstep.engine.kv_cache.spec import FULL, Pool
from lockstep.engine.loading.precision import Precision
from lockstep.engine.model.decoder import Decoder
from lockstep.engine.model.draft_heads import DraftHead
from lockstep.engine.model.vision_tower import VisionTower
from lockstep.engine.sampling.sampler import Sampler
from lockstep.engine.worker.head_runner import HeadRunner
from lockstep.engine.worker.kv_transfer import KVTransfers
from lockstep.engine.worker.memory import (
    Footprint,
    cache_blocks,
    context_length,
    host_blocks,
)
from lockstep.engine.worker.model_runner import ModelRunner
from lockstep.engine.worker.warm_up import warm_up, warm_up_tower

logger = logging.getLogger(__name__)

_POOLING_STEP_TOKENS = 2048


def start_rank(
    config: EngineConfig, channel: Channel, ranks_on_host: int = 1, gpu_index: int = 0
) -> Rank:
    """Load a shard, join the group and allocate the cache.

    All ranks call this together. The CPU ranks on a host, of any group, divide it among them.
    """
    load = partial(_load, config, channel, ranks_on_host, gpu_index)
    return start_together(channel, load, partial(_join, channel, ranks_on_host))


class _Loaded(NamedTuple):
    config: EngineConfig
    checkpoint: Checkpoint
    context: int
    device: Device
    untouched: Memory  # the device's, before loading
    decoder: Decoder
    draft_decoder: Decoder | None
    tower: VisionTower | None
    draft: DraftSource | None
    shards: list[Shard]
    head_problem: str | None  # only of a head that nobody asked for, which it can do without

    def without_head(self) -> "_Loaded":
        config = self.config.model_copy(update={"mtp": False})
        return self._replace(config=config, draft_decoder=None, draft=None)


def _load(config: EngineConfig, channel: Channel, ranks_on_host: int, gpu_index: int) -> _Loaded:
    has_weights = config.load_format != "dummy"
    checkpoint = Checkpoint.of(config, weights=has_weights)
    is_head_optional = config.mtp is None and not config.draft_model
    config = with_speculation_settled(config, checkpoint)
    context = context_length(config, checkpoint.spec)
    draft = open_draft(config, checkpoint, weights=has_weights)
    device = open_device(config, gpu_index, ranks_on_host)
    untouched = device.memory()
    precision = Precision.of(config.quantization, checkpoint.quantisation)
    shards = precision.shards(checkpoint.spec, config)
    shard, head = shards[channel.rank], draft.spec if draft and draft.is_head else None
    decoder = load_model(config, checkpoint, shard, device, context, head)
    is_here = shard.stage.is_last if head else channel.rank == 0
    draft_decoder = head_problem = None
    try:
        if draft and is_here:
            draft_decoder = load_draft(config, draft, decoder, device, context)
            if is_head_optional:  # at worst, an unread tensor makes its drafts miss
                draft_decoder.leftovers.clear()
    except StartupError as error:
        if not is_head_optional:
            raise
        head_problem = str(error)
    tower = None if channel.rank else load_tower(config, checkpoint, decoder.kernels, device)
    models = decoder, draft_decoder, tower
    return _Loaded(
        config, checkpoint, context, device, untouched, *models, draft, shards, head_problem
    )


def _join(channel: Channel, ranks_on_host: int, loaded: _Loaded) -> Rank:
    if problem := next(filter(None, channel.all_gather_object(loaded.head_problem)), None):
        logger.warning("The model's multi-token-prediction layers are not used: %s", problem)
        loaded = loaded.without_head()
    given, checkpoint, context, device, untouched, decoder, draft, tower, *_ = loaded
    agree_on_weights(channel, decoder, draft)
    if checkpoint.spec.pooling and not given.max_num_batched_tokens:  # no stream waits on a step
        step_tokens = max(given.step_tokens, _POOLING_STEP_TOKENS)
        given = given.model_copy(update={"max_num_batched_tokens": step_tokens})
    # A step may run past its budget, to finish what cannot be broken.
    most_rows = given.step_tokens + checkpoint.spec.longest_unbroken(context)
    config = given.model_copy(update={"max_num_batched_tokens": most_rows})
    device.activate()
    memory = device.memory()
    decoder.group, links = form_group(config, channel, decoder.shard, decoder.kernels)

    slots, lora_rank = adapter_room(config, checkpoint.spec)
    limits = replace(
        checkpoint.limits(context),
        adapter_slots=slots,
        max_lora_rank=lora_rank,
        logprobs_mode=config.logprobs_mode,
    )
    runner = ModelRunner(decoder, device, config, context, links)
    draft_runner: ModelRunner | None = None
    if isinstance(draft, DraftHead):
        draft.group = decoder.group
        draft_runner = HeadRunner(draft, runner, config, context)
    elif draft:
        draft_runner = ModelRunner(draft, device, config, context)
    runners = [runner, draft_runner] if draft_runner else [runner]
    sampler = Sampler(decoder.kernels, device, limits, config.max_num_seqs, checkpoint.tokenizer)
    layout = CacheLayout.of(checkpoint.spec.cache_groups(), config, context)

    def allocate_caches(blocks: int) -> None:
        sizes, dtype = layout.sizes(blocks), choose_cache_type(config, decoder.kernels)
        runner.allocate_cache(sizes, dtype)
        if draft_runner:
            draft_runner.allocate_cache({FULL: sizes[FULL]}, dtype)

    allocate_caches(0)
    loaded_bytes = sum(each.decoder.weight_bytes for each in runners)
    loaded_bytes += decoder.slots.size_bytes if decoder.slots else 0
    step_bytes = sum(each.size_bytes for each in runners) + sampler.size_bytes
    if isinstance(device, Gpu):
        # Measuring also finds graphs, kernel code, scratch memory, temporaries and NCCL's own.
        for each in runners:
            warm_up(each, sampler, config, context)
        if tower:
            warm_up_tower(tower, context)
        loaded_bytes = untouched.free_bytes - memory.free_bytes
        step_bytes = memory.free_bytes - device.memory().free_bytes

    block_bytes = sum((each.block_bytes for each in runners), Counter[Pool]())
    footprint = Footprint(loaded_bytes, step_bytes, block_bytes)
    blocks = min(channel.all_gather_object(cache_blocks(config, footprint, memory, layout)))
    free_bytes = host.memory().free_bytes // ranks_on_host
    free_bytes -= 0 if isinstance(device, Gpu) else footprint.cache_bytes(layout, blocks)
    offloaded = Footprint(0, 0, runner.cache.block_bytes)
    on_host = min(channel.all_gather_object(host_blocks(config, offloaded, layout, free_bytes)))
    allocate_caches(blocks)
    runner.cache.allocate_host_tier(layout.sizes(on_host), device.empty_on_host)
    limits = replace(limits, max_model_len=layout.longest_sequence(blocks))
    return Rank(
        config=given,
        checkpoint=checkpoint,
        channel=channel,
        runner=runner,
        sampler=sampler,
        limits=limits,
        cache_layout=layout,
        cache_blocks=blocks,
        cache_bytes=footprint.cache_bytes(layout, blocks),
        host_blocks=on_host,
        shards=loaded.shards,
        transfers=KVTransfers(channel, runner),
        draft_runner=draft_runner,
        tower=tower,
        draft=loaded.draft,
        context=context,
    )
