"""Collectives through `torch.distributed`: NCCL between GPUs, and Gloo between CPUs."""

import ipaddress
import os
import socket
import threading
from datetime import timedelta

import psutil
import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import FileStore, Store, TCPStore  # type: ignore[attr-defined]

from lockstep.engine.devices.requirements import require_lockable_memory
from lockstep.engine.distributed.channel import Channel
from lockstep.engine.distributed.group import RankGroup, Sharded
from lockstep.kernels.interface import Kernels

_ABORTING_S = 3

# PyTorch 2.13 renamed it, and warns of the old name.
_all_gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)


class DistributedGroup(RankGroup):
    """A process group of `torch.distributed`."""

    def __init__(self, channel: Channel, device: torch.device, timeout_s: float) -> None:
        on_gpu = device.type == "cuda"
        if on_gpu and len(set(channel.all_gather_object(socket.gethostname()))) > 1:
            require_lockable_memory()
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

    def all_gather(self, matrix: Sharded, to_leader: bool = False) -> None:
        if not matrix.is_rank_major:  # for the C++ kernels, or for heads that divide irregularly
            parts = Sharded.rank_major(matrix.whole, matrix.split)
            parts.mine.copy_(matrix.mine)
            self.all_gather(parts, to_leader)
            if self.rank == 0 or not to_leader:
                parts.unpack(matrix.whole)
        elif to_leader:
            dist.gather(matrix.whole[self.rank], None if self.rank else list(matrix.whole), dst=0)
        else:
            _all_gather(matrix.whole.flatten(0, 1), matrix.whole[self.rank])

    def can_be_captured_by(self, kernels: Kernels) -> bool:
        return kernels.captures_pytorch

    def all_reduce(self, buffer: Tensor) -> None:
        dist.all_reduce(buffer)

    def broadcast(self, vector: Tensor) -> None:
        dist.broadcast(vector, src=0)

    def leave(self) -> None:
        dist.destroy_process_group()

    def _store(self, channel: Channel) -> Store:
        host = channel.leader_host
        if ipaddress.ip_address(host).is_loopback:
            # Stay on this machine: a TCP store asks DNS about its peers, and Gloo and NCCL
            # would listen on the host's outward address.
            os.environ.update(_interface_variables(socket.if_indextoname(1)))
            nameless = os.memfd_create("lockstep-store") if self.rank == 0 else None
            return FileStore(
                channel.broadcast_object(f"/proc/{os.getpid()}/fd/{nameless}"), self.size
            )
        # Gloo would take the host name's address, which on Debian is a loopback one, and NCCL
        # the first interface that it likes, which the other ranks may have no route to.
        for variable, value in _interface_variables(_interface_towards(host)).items():
            os.environ.setdefault(variable, value)
        if self.rank > 0:
            return TCPStore(host, channel.broadcast_object(0), self.size, timeout=self._timeout)
        store = TCPStore(host, 0, self.size, True, self._timeout, wait_for_workers=False)
        channel.broadcast_object(store.port)
        return store


def abort_collectives() -> None:
    """Leave the group, if there is one, without waiting for it. NCCL's kernels stop waiting too."""
    if dist.is_initialized():
        # Aborting can itself wait, on a graph that holds a collective.
        aborter = threading.Thread(target=dist.distributed_c10d._abort_process_group, daemon=True)
        aborter.start()
        aborter.join(_ABORTING_S)


def _interface_variables(name: str) -> dict[str, str]:
    """NCCL takes a bare name for a prefix, so that `eth1` would also match `eth10`."""
    return {"GLOO_SOCKET_IFNAME": name, "NCCL_SOCKET_IFNAME": f"={name}"}


def address_towards(host: str) -> str:
    """This machine's, on the route to `host`."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    with socket.socket(family, socket.SOCK_DGRAM) as probe:
        probe.connect((host, 1))  # picks a route, and sends nothing
        return str(probe.getsockname()[0])


def _interface_towards(host: str) -> str:
    ours, interfaces = address_towards(host), psutil.net_if_addrs().items()
    return next(name for name, held in interfaces if any(each.address == ours for each in held))
