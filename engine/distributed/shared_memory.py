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
from lockstep.engine.distributed.group import RankGroup, Sharded
from lockstep.engine.distributed.shard import Shard
from lockstep.kernels.cpu._native import Exchange
from lockstep.kernels.cpu.kernels import CpuKernels
from lockstep.kernels.interface import Kernels


class SharedMemoryGroup(RankGroup):
    description = "Gloo and shared memory"

    def __init__(self, shard: Shard, kernels: CpuKernels, segment: int, timeout_s: float) -> None:
        """It may be used once all ranks have made theirs."""
        self.rank, self.size, self._kernels = shard.rank, shard.size, kernels
        self._exchange = Exchange(segment, shard.rank, shard.size, timeout_s)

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


def open_segment(channel: Channel, ranks: range) -> int | None:
    """A descriptor of one anonymous file on all `ranks`, or None if one cannot reach it.

    It has no name that could clash or be left behind, and a small /dev/shm does not limit it.
    """
    name, segment = f"lockstep-{secrets.token_hex(16)}", None
    if channel.rank == ranks.start and hasattr(os, "memfd_create"):
        segment = os.memfd_create(name)
    name, link = channel.all_gather_object((name, Path(f"/proc/{os.getpid()}/fd/{segment}")))[
        ranks.start
    ]
    if channel.rank != ranks.start:
        with suppress(OSError):
            if name in str(link.readlink()):  # on another host, the path means something else
                segment = os.open(link, os.O_RDWR)
    if all(channel.all_gather_object(segment is not None)[ranks.start : ranks.stop]):
        return segment
    if segment is not None:
        os.close(segment)
    return None
