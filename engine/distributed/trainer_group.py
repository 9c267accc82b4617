"""The group of a trainer, which is rank 0, and all of a model's ranks, to which it sends bytes."""

import pickle
import pickletools
import socket
from abc import ABC, abstractmethod
from datetime import timedelta

import torch
from tenacity import Retrying, stop_after_delay, wait_fixed
from torch import Tensor
from torch.distributed import TCPStore  # type: ignore[attr-defined]

from lockstep.engine.devices.device import Device, Gpu
from lockstep.engine.distributed import nccl
from lockstep.engine.distributed.world import gloo_group
from lockstep.engine.errors import StartupError
from lockstep.engine.weight_transfer import InitInfo

_ID_KEY = "broadcast_from/0/0"  # where vLLM's trainer side puts NCCL's id
_CONNECT_S = 15


class TrainerGroup(ABC):
    @abstractmethod
    def broadcast(self, content: Tensor) -> None:
        """Bytes on this rank's device. It returns once they have arrived."""

    def close(self) -> None:  # noqa: B027
        """Leave, without waiting for the others."""


def join_trainer_group(
    init: InitInfo,
    rank: int,
    device: Device,
    timeout_s: float,
    listener: socket.socket | None = None,
) -> TrainerGroup:
    """NCCL between GPUs, and Gloo between CPUs. The trainer gives its `listener` away."""
    timeout, address = timedelta(seconds=timeout_s), (init.master_address, init.master_port)
    if not listener:  # the store would try for minutes, with nothing to say why
        for attempt in Retrying(
            stop=stop_after_delay(_CONNECT_S), wait=wait_fixed(0.05), reraise=True
        ):
            with attempt:
                socket.create_connection(address, _CONNECT_S).close()
    descriptor = listener.detach() if listener else None
    store = TCPStore(
        *address, init.world_size, rank == 0, timeout, master_listen_fd=descriptor, use_libuv=False
    )
    if isinstance(device, Gpu):
        return _Nccl(store, rank, init.world_size, device)
    return _Gloo(store, rank, init, timeout)


def unique_id_in(pickled: bytes) -> bytes:
    """It is read from the opcodes, since loading a stranger's pickle would run their code."""
    for _, argument, _ in pickletools.genops(pickled):
        if isinstance(argument, bytes) and len(argument) == nccl.ID_BYTES:
            return argument
    raise StartupError("the trainer gave no NCCL id")


class _Gloo(TrainerGroup):
    def __init__(self, store: TCPStore, rank: int, init: InitInfo, timeout: timedelta) -> None:
        self._group = gloo_group(store, rank, init.world_size, init.master_address, timeout)

    def broadcast(self, content: Tensor) -> None:
        self._group.broadcast([content]).wait()


class _Nccl(TrainerGroup):
    def __init__(self, store: TCPStore, rank: int, size: int, device: Gpu) -> None:
        device.activate()
        if rank == 0:
            store.set(_ID_KEY, pickle.dumps(nccl.new_unique_id()))  # type: ignore[arg-type]
        self._store, self._device = store, device  # the trainer's store must outlive the joining
        self._communicator = nccl.Communicator(unique_id_in(store.get(_ID_KEY)), rank, size)
        self._stream = torch.cuda.Stream(device.torch)  # so that steps go on meanwhile
        with torch.cuda.stream(self._stream):
            self._communicator.all_reduce(
                torch.zeros(1, device=device.torch)
            )  # as vLLM's side does
            device.fence()()

    def broadcast(self, content: Tensor) -> None:
        self._device.activate()
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            self._communicator.broadcast(content)
            self._device.fence()()

    def close(self) -> None:
        self._communicator.abort()
