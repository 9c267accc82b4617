"""The collectives of a tensor-parallel group, over `torch.distributed`."""

import ipaddress
import os
import socket
from datetime import timedelta
from typing import Any

import torch.distributed as dist
from torch import Tensor
from torch.distributed import TCPStore  # type: ignore[attr-defined]

from lockstep.engine.model.shard import Split
from lockstep.engine.rendezvous import Membership

_JOIN_TIMEOUT = timedelta(minutes=10)
_STEP_TIMEOUT = timedelta(minutes=10)
_IDLE_TIMEOUT = timedelta(days=3650)  # a dead leader closes its sockets, which ends the wait


class RankGroup:
    """A group of one, for which every collective is already done."""

    rank = 0
    size = 1

    def gather(self, buffer: Tensor, split: Split) -> None:
        """Fill in the other ranks' columns of `buffer`, given this rank's."""

    def add(self, buffer: Tensor) -> None:
        """Sum `buffer` over the ranks, in place."""

    def share(self, buffer: Tensor) -> None:
        """Copy the leader's `buffer` to every rank."""

    def announce(self, message: Any = None) -> Any:
        """Return the leader's `message` on every rank, however long it takes to come."""
        return message

    def collect(self, message: Any) -> list[Any]:
        """Return every rank's `message` on every rank."""
        return [message]

    def leave(self) -> None:
        pass


class DistributedGroup(RankGroup):
    def __init__(self, membership: Membership, size: int, listener: socket.socket | None) -> None:
        self.rank, self.size = membership.rank, size
        if ipaddress.ip_address(membership.leader_host).is_loopback:
            # Otherwise Gloo listens on whatever address the host's name has.
            os.environ["GLOO_SOCKET_IFNAME"] = socket.if_indextoname(1)
        store = TCPStore(
            membership.leader_host,
            membership.leader_port,
            size,
            is_master=self.rank == 0,
            timeout=_JOIN_TIMEOUT,
            master_listen_fd=listener.detach() if listener else None,
        )
        dist.init_process_group(
            "gloo", store=store, rank=self.rank, world_size=size, timeout=_STEP_TIMEOUT
        )
        self._control = dist.new_group(backend="gloo", timeout=_IDLE_TIMEOUT)

    def gather(self, buffer: Tensor, split: Split) -> None:
        widths = [share.stop - share.start for share in split.shares]
        padded = buffer.new_empty(self.size, len(buffer), max(widths))
        padded[self.rank, :, : widths[self.rank]] = buffer[:, split.mine]
        dist.all_gather_into_tensor(padded.flatten(0, 1), padded[self.rank])
        for rank, share in enumerate(split.shares):
            if rank != self.rank:
                buffer[:, share] = padded[rank, :, : widths[rank]]

    def add(self, buffer: Tensor) -> None:
        dist.all_reduce(buffer)

    def share(self, buffer: Tensor) -> None:
        dist.broadcast(buffer, src=0)

    def announce(self, message: Any = None) -> Any:
        box = [message]
        dist.broadcast_object_list(box, src=0, group=self._control)
        return box[0]

    def collect(self, message: Any) -> list[Any]:
        messages: list[Any] = [None] * self.size
        dist.all_gather_object(messages, message, group=self._control)
        return messages

    def leave(self) -> None:
        dist.destroy_process_group()
