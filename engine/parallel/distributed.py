"""Collectives through `torch.distributed`: NCCL between GPUs, and Gloo between CPUs."""

import ipaddress
import os
import socket
from datetime import timedelta

import psutil
import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import FileStore, Store, TCPStore  # type: ignore[attr-defined]

from lockstep.engine.model.shard import Split
from lockstep.engine.parallel.channel import Channel
from lockstep.engine.parallel.group import RankGroup
from lockstep.kernels.interface import Kernels

# PyTorch 2.13 renamed it, and warns of the old name.
_all_gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)


class DistributedGroup(RankGroup):
    def __init__(self, channel: Channel, device: torch.device, timeout_s: float) -> None:
        on_gpu = device.type == "cuda"
        self.description = "NCCL" if on_gpu else "Gloo"
        self.rank, self.size = channel.rank, channel.size
        self._timeout = timedelta(seconds=timeout_s)
        dist.init_process_group(
            self.description.lower(),
            store=self._store(channel),
            rank=self.rank,
            world_size=self.size,
            timeout=self._timeout,
            device_id=device if on_gpu else None,
        )

    def gather(self, buffer: Tensor, split: Split) -> None:
        rows, widths = len(buffer), [share.stop - share.start for share in split.shares]
        is_even = min(widths) == max(widths)
        if is_even and rows == 1:  # already in the collective's own layout
            _all_gather(buffer[0], buffer[0, split.mine])
            return
        padded = buffer.new_empty(self.size, rows, max(widths))
        padded[self.rank, :, : split.width] = buffer[:, split.mine]
        _all_gather(padded.flatten(0, 1), padded[self.rank])
        if is_even:
            buffer.view(rows, self.size, -1).copy_(padded.transpose(0, 1))
        else:
            torch.cat(
                [part[:, :width] for part, width in zip(padded, widths, strict=True)], 1, out=buffer
            )

    def can_be_recorded_by(self, kernels: Kernels) -> bool:
        return kernels.records_pytorch

    def add(self, buffer: Tensor) -> None:
        dist.all_reduce(buffer)

    def share(self, vector: Tensor) -> None:
        dist.broadcast(vector, src=0)

    def leave(self) -> None:
        dist.destroy_process_group()

    def _store(self, channel: Channel) -> Store:
        host = channel.leader_host
        if ipaddress.ip_address(host).is_loopback:
            # Stay on this machine: a TCP store asks DNS about its peers, and Gloo and NCCL
            # would listen on the host's outward address.
            for backend in ("GLOO", "NCCL"):
                os.environ[f"{backend}_SOCKET_IFNAME"] = socket.if_indextoname(1)
            nameless = os.memfd_create("lockstep-store") if self.rank == 0 else None
            return FileStore(channel.announce(f"/proc/{os.getpid()}/fd/{nameless}"), self.size)
        # Gloo would take the host name's address, which on Debian is a loopback one.
        os.environ.setdefault("GLOO_SOCKET_IFNAME", _interface_towards(host))
        if self.rank > 0:
            return TCPStore(host, channel.announce(), self.size, timeout=self._timeout)
        store = TCPStore(host, 0, self.size, True, self._timeout, wait_for_workers=False)
        channel.announce(store.port)
        return store


def _interface_towards(host: str) -> str:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    with socket.socket(family, socket.SOCK_DGRAM) as probe:
        probe.connect((host, 1))  # picks a route, and sends nothing
        ours = probe.getsockname()[0]
    interfaces = psutil.net_if_addrs().items()
    return next(name for name, held in interfaces if any(each.address == ours for each in held))
