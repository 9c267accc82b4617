"""Collectives through `torch.distributed`."""

import ipaddress
import os
import socket
import tempfile
from datetime import timedelta

import torch.distributed as dist
from torch import Tensor
from torch.distributed import FileStore, Store, TCPStore  # type: ignore[attr-defined]

from lockstep.engine.model.shard import Split
from lockstep.engine.parallel.channel import Channel
from lockstep.engine.parallel.group import RankGroup

COLLECTIVE_TIMEOUT = timedelta(minutes=10)

# PyTorch 2.13 renamed it, and warns of the old name.
_all_gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)


class DistributedGroup(RankGroup):
    description = "Gloo"
    can_be_recorded = False

    def __init__(self, channel: Channel) -> None:
        self.rank, self.size = channel.rank, channel.size
        self._store_folder = tempfile.TemporaryDirectory(prefix="lockstep-")
        dist.init_process_group(
            "gloo",
            store=self._store(channel),
            rank=self.rank,
            world_size=self.size,
            timeout=COLLECTIVE_TIMEOUT,
        )

    def gather(self, buffer: Tensor, split: Split) -> None:
        widths = [share.stop - share.start for share in split.shares]
        padded = buffer.new_empty(self.size, len(buffer), max(widths))
        padded[self.rank, :, : widths[self.rank]] = buffer[:, split.mine]
        _all_gather(padded.flatten(0, 1), padded[self.rank])
        for rank, share in enumerate(split.shares):
            if rank != self.rank:
                buffer[:, share] = padded[rank, :, : widths[rank]]

    def add(self, buffer: Tensor) -> None:
        dist.all_reduce(buffer)

    def share(self, vector: Tensor) -> None:
        dist.broadcast(vector, src=0)

    def leave(self) -> None:
        dist.destroy_process_group()
        self._store_folder.cleanup()

    def _store(self, channel: Channel) -> Store:
        host = channel.leader_host
        if ipaddress.ip_address(host).is_loopback:
            # Stay on this machine: a TCP store asks DNS about its peers, and Gloo would listen
            # on whatever address the host's name has.
            os.environ["GLOO_SOCKET_IFNAME"] = socket.if_indextoname(1)
            return FileStore(channel.announce(f"{self._store_folder.name}/store"), self.size)
        if self.rank > 0:
            return TCPStore(host, channel.announce(), self.size, timeout=COLLECTIVE_TIMEOUT)
        store = TCPStore(host, 0, self.size, True, COLLECTIVE_TIMEOUT, wait_for_workers=False)
        channel.announce(store.port)
        return store
