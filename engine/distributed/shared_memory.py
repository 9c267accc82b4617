"""Collectives through shared memory, for CPU ranks on one host.

A layer needs four, and one through Gloo takes longer than a small model's whole layer.
"""

import os
import secrets
from contextlib import suppress
from pathlib import Path

import torch
from torch import Tensor

from lockstep.engine.distributed.channel import Channel
from lockstep.engine.distributed.group import Sharded
from lockstep.engine.distributed.torch_group import DistributedGroup
from lockstep.kernels.cpu._native import Exchange
from lockstep.kernels.cpu.kernels import CpuKernels
from lockstep.kernels.interface import Kernels


class SharedMemoryGroup(DistributedGroup):
    def __init__(
        self, channel: Channel, kernels: CpuKernels, segment: int, timeout_s: float
    ) -> None:
        self._kernels = kernels
        self._exchange = Exchange(segment, channel.rank, channel.size, timeout_s)
        super().__init__(channel, kernels.device, timeout_s)  # past it, all ranks have the segment
        self.description = "Gloo and shared memory"

    def can_be_captured_by(self, kernels: Kernels) -> bool:
        return kernels is self._kernels

    def all_gather(self, matrix: Sharded, to_leader: bool = False) -> None:
        edges = list(matrix.split.edges)
        self._kernels.all_gather(
            self._exchange, matrix.whole, edges, self.rank == 0 or not to_leader
        )

    def all_reduce(self, buffer: Tensor) -> None:
        self._kernels.all_reduce(self._exchange, buffer)

    def broadcast(self, vector: Tensor) -> None:
        bits = vector.view(torch.float32)[None]
        self._kernels.all_gather(self._exchange, bits, [0] + [len(vector)] * self.size)


def open_segment(channel: Channel) -> int | None:
    """A descriptor of one anonymous file on every rank, or None if some rank cannot reach it.

    It has no name that could clash or be left behind, and a small /dev/shm does not limit it.
    """
    name, segment = channel.broadcast_object(f"lockstep-{secrets.token_hex(16)}"), None
    if channel.rank == 0 and hasattr(os, "memfd_create"):
        segment = os.memfd_create(name)
    link = Path(channel.broadcast_object(f"/proc/{os.getpid()}/fd/{segment}"))
    if channel.rank > 0:
        with suppress(OSError):
            if name in str(link.readlink()):  # on another host, the path means something else
                segment = os.open(link, os.O_RDWR)
    if all(channel.all_gather_object(segment is not None)):
        return segment
    if segment is not None:
        os.close(segment)
    return None
