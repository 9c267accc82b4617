"""Picks the fastest collectives that a group's ranks can use."""

from lockstep.engine.config import EngineConfig
from lockstep.engine.distributed.channel import Channel
from lockstep.engine.distributed.group import RankGroup
from lockstep.engine.distributed.torch_group import DistributedGroup
from lockstep.kernels.interface import Kernels


def form_group(config: EngineConfig, channel: Channel, kernels: Kernels) -> RankGroup:
    if channel.size == 1:
        return RankGroup()
    if config.shared_memory and config.device != "cuda":
        from lockstep.engine.distributed.shared_memory import SharedMemoryGroup, open_segment
        from lockstep.kernels.cpu.kernels import CpuKernels

        if isinstance(kernels, CpuKernels) and (segment := open_segment(channel)) is not None:
            return SharedMemoryGroup(channel, kernels, segment, config.step_timeout)
    return DistributedGroup(channel, kernels.device, config.step_timeout)
