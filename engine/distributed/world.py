"""Joins all of a replica's ranks in `torch.distributed`'s world, and takes them out again."""

import ipaddress
import os
import socket
import threading
from datetime import timedelta
from typing import Any

import psutil
import torch
import torch.distributed as dist
from torch.distributed import FileStore, Store, TCPStore  # type: ignore[attr-defined]

from lockstep.engine.devices.requirements import require_lockable_memory
from lockstep.engine.distributed.channel import Channel

_ABORTING_S = 3


def join_world(channel: Channel, device: torch.device, timeout_s: float) -> str:
    """Returns the name of the backend."""
    on_gpu, timeout = device.type == "cuda", timedelta(seconds=timeout_s)
    if on_gpu and len(set(channel.all_gather_object(socket.gethostname()))) > 1:
        require_lockable_memory()
    backend = "NCCL" if on_gpu else "Gloo"
    # PyTorch keys a group in the store by this count, which a world that failed to form leaves at
    # one. Fresh ranks would wait under another key.
    dist.distributed_c10d._world.group_count = 0
    dist.init_process_group(
        backend.lower(),
        store=_store(channel, timeout),
        rank=channel.rank,
        world_size=channel.size,
        timeout=timeout,
        device_id=device if on_gpu else None,
    )
    return backend


def leave_world() -> None:
    dist.destroy_process_group()


def gloo_group(store: Store, rank: int, size: int, towards: str, timeout: timedelta) -> Any:
    """A group apart from the world, on the interface that reaches the host `towards`."""
    options = dist.ProcessGroupGloo._Options()  # type: ignore[attr-defined]
    options._devices = [dist.ProcessGroupGloo.create_device(hostname=address_towards(towards))]
    options._timeout = timeout
    return dist.ProcessGroupGloo(store, rank, size, options)


def _store(channel: Channel, timeout: timedelta) -> Store:
    host, size = channel.leader_host, channel.size
    if ipaddress.ip_address(host).is_loopback:
        # Stay on this machine: a TCP store asks DNS about its peers, and Gloo and NCCL
        # would listen on the host's outward address.
        os.environ.update(_interface_variables(socket.if_indextoname(1)))
        nameless = os.memfd_create("lockstep-store") if channel.rank == 0 else None
        return FileStore(channel.broadcast_object(f"/proc/{os.getpid()}/fd/{nameless}"), size)
    # Gloo would take the host name's address, which on Debian is a loopback one, and NCCL
    # the first interface that it likes, which the other ranks may have no route to.
    for variable, value in _interface_variables(_interface_towards(host)).items():
        os.environ.setdefault(variable, value)
    if channel.rank > 0:
        return TCPStore(host, channel.broadcast_object(0), size, timeout=timeout)
    store = TCPStore(host, 0, size, True, timeout, wait_for_workers=False)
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
