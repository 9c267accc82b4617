"""A rank that has started, and what it does from then on."""

from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

import torch

from lockstep.engine.checkpoint.draft import DraftSource
from lockstep.engine.checkpoint.metadata import Checkpoint
from lockstep.engine.config import EngineConfig
from lockstep.engine.core.loop import Engine
from lockstep.engine.core.weights import (
    agree_on_weights,
    draft_loader,
    model_loader,
    tower_loader,
)
from lockstep.engine.distributed.channel import Channel
from lockstep.engine.distributed.shard import Shard
from lockstep.engine.distributed.world import abort_collectives, leave_world
from lockstep.engine.kv_cache.layout import CacheLayout
from lockstep.engine.kv_cache.manager import KVCacheManager
from lockstep.engine.limits import ModelLimits
from lockstep.engine.model.vision_tower import VisionTower
from lockstep.engine.sampling.sampler import Sampler
from lockstep.engine.scheduling.scheduler import Scheduler
from lockstep.engine.speculation.startup import choose_proposers
from lockstep.engine.worker.commands import (
    ExecuteModel,
    Shutdown,
    StageBlocks,
    receive_command,
    send_command,
)
from lockstep.engine.worker.head_runner import HeadRunner
from lockstep.engine.worker.image_encoder import ImageEncoder
from lockstep.engine.worker.kv_transfer import KVTransfers
from lockstep.engine.worker.memory import (
    readable,
)
from lockstep.engine.worker.model_runner import ModelRunner
from lockstep.engine.worker.pooling_executor import executor_for


@dataclass(frozen=True)
class Rank:
    """A rank that has started. Rank 0 calls `lead`, and the others `follow`."""

    config: EngineConfig
    checkpoint: Checkpoint
    channel: Channel
    runner: ModelRunner
    sampler: Sampler
    limits: ModelLimits
    cache_layout: CacheLayout
    cache_blocks: int
    cache_bytes: int
    host_blocks: int
    shards: list[Shard]  # of every rank
    transfers: KVTransfers
    draft_runner: ModelRunner | None  # of a draft model, only on the leader
    tower: VisionTower | None  # only on the leader
    draft: DraftSource | None
    context: int  # that it was loaded for, which a small cache may shorten

    @property
    def description(self) -> str:
        decoder, slots = self.runner.decoder, self.runner.decoder.slots
        adapters = (
            f"adapters: {slots.count} slots in {readable(slots.size_bytes)}; " if slots else ""
        )
        first, *_, last = [*decoder.spec.layers_of(decoder.shard)] * 2
        layers = f"layers: {first} to {last}; " * (self.config.pipeline_parallel_size > 1)
        on_host = f", and on the host {self.cache_layout.describe(self.host_blocks)}"
        return (
            f"{layers}kernels: {decoder.kernels.description}{', eager' * self.runner.is_eager}; "
            f"collectives: {decoder.group.description}; "
            f"weights: {readable(decoder.weight_bytes)}; {adapters}"
            f"KV cache: {self.cache_layout.describe(self.cache_blocks)} in "
            f"{readable(self.cache_bytes)}{on_host * bool(self.host_blocks)}; "
            f"context: {self.limits.max_model_len:,} tokens"
        )

    def lead(self, weight_version: str = "") -> Engine:
        cache = KVCacheManager(self.cache_layout, self.cache_blocks, self.host_blocks)
        config, runner = self.config, self.runner
        if self.limits.unbroken == "prompts":  # no part of one is of use without the rest
            config = config.model_copy(update={"enable_prefix_caching": False})
        if self.limits.task == "generate":
            self.sampler.grammars.warm_up()
        return Engine(
            Scheduler(config, self.limits, cache),
            executor_for(runner)(runner, self.sampler, self.channel, self.draft_runner),
            choose_proposers(config, runner, self.draft_runner, self.sampler),
            ImageEncoder(self.tower, runner.device) if self.tower else None,
            weight_version,
        )

    @torch.inference_mode()
    def follow(self, load_weights: Callable[[], None] = lambda: None) -> None:
        """Do the leader's work for as long as there is a leader."""
        self.runner.device.activate()
        while not isinstance(command := receive_command(self.channel), Shutdown):
            if isinstance(command, ExecuteModel):
                runner = self.draft_runner if command.is_draft else None
                deque((runner or self.runner).run(command, history=None), maxlen=0)
            elif isinstance(command, StageBlocks):
                self.transfers.stage(command)
            else:
                load_weights()
        self.leave()

    def stage_blocks(self, command: StageBlocks) -> None:
        """On the leader, with no step in flight: has every rank do so."""
        send_command(self.channel, command)
        self.transfers.stage(command)

    def reload(self, checkpoint: Checkpoint) -> None:
        """Replace the weights. All ranks call it together, between steps.

        The old ones go first, since a GPU has no room for both.
        """
        config, model, head = self.config, self.runner.decoder, self.draft_runner
        # A head borrows the model's tables.
        runners = [self.runner, *([head] if isinstance(head, HeadRunner) else [])]
        for runner in runners:
            runner.drop_graphs()
            runner.decoder.unload()
        self.runner.adapters.forget_slots()
        self.runner.device.release_unused_memory()
        model.load(model_loader(config, checkpoint, model.kernels, model.shard, self.context))
        if self.draft and isinstance(head, HeadRunner):
            head.decoder.load(draft_loader(config, self.draft, model, self.context))
        if self.tower:
            self.tower.load(tower_loader(config, checkpoint, self.tower.spec.tower, model.kernels))
        self.runner.device.release_unused_memory()
        agree_on_weights(self.channel, model, None)  # and no collective times out on a slow rank
        for runner in runners:
            runner.capture_graphs()

    def leave(self) -> None:
        """Leave a working group. The leader first dismisses the others."""
        if self.channel.rank == 0:
            with suppress(OSError):
                send_command(self.channel, Shutdown())
        self.channel.close()
        self.transfers.channel.interrupt()
        if self.draft_runner:
            self.draft_runner.drop_graphs()
        self.runner.drop_graphs()
        if self.channel.size > 1:
            leave_world()

    def abort(self) -> None:
        """Leave a broken group, in which a collective may be waiting for ever."""
        self.channel.interrupt()
        if self.channel.size > 1:
            abort_collectives()
