"""Links a replica's stages, and picks the fastest collectives that each stage's ranks can use."""

from datetime import timedelta

import torch.distributed as dist

from lockstep.engine.config import EngineConfig
from lockstep.engine.distributed.channel import Channel
from lockstep.engine.distributed.group import RankGroup
from lockstep.engine.distributed.shard import Shard
from lockstep.engine.distributed.stage_links import StageLinks
from lockstep.engine.distributed.torch_group import DistributedGroup
from lockstep.engine.distributed.world import join_world
from lockstep.kernels.interface import Kernels


def form_group(
    config: EngineConfig, channel: Channel, shard: Shard, kernels: Kernels
) -> tuple[RankGroup, StageLinks | None]:
    if channel.size == 1:
        return RankGroup(), None
    stages = [range(first, first + shard.size) for first in range(0, channel.size, shard.size)]
    own, timeout = stages[channel.rank // shard.size], timedelta(seconds=config.step_timeout)
    group = (
        _in_shared_memory(config, channel, shard, kernels, own) if shard.size > 1 else RankGroup()
    )
    backend = join_world(channel, kernels.device, config.step_timeout)  # which waits for all
    if len(stages) == 1:
        return group or DistributedGroup(own, channel.rank, backend), None
    # Every rank takes part in making every group.
    handles = {each: dist.new_group(list(each), timeout) for each in stages if shard.size > 1}
    links = StageLinks(channel.rank, shard.size, len(stages), dist.new_group(timeout=timeout))
    return group or DistributedGroup(own, channel.rank, backend, handles[own]), links


def _in_shared_memory(
    config: EngineConfig, channel: Channel, shard: Shard, kernels: Kernels, ranks: range
) -> RankGroup | None:
    if not config.shared_memory or config.device == "cuda":
        return None

    from lockstep.engine.distributed.shared_memory import SharedMemoryGroup, open_segment
    from lockstep.kernels.cpu.kernels import CpuKernels

    if isinstance(kernels, CpuKernels) and (segment := open_segment(channel, ranks)) is not None:
        return SharedMemoryGroup(shard, kernels, segment, config.step_timeout)
    return None
