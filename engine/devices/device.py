"""The devices that a rank runs on: the CPU, or an NVIDIA GPU."""

import platform
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

from lockstep.engine.devices import host
from lockstep.engine.devices.requirements import compiler_problem, gpu_problem
from lockstep.engine.errors import StartupError

_POLL_S = 50e-6


class Device:
    """Moves data to and from a device. Only a fence waits, so a whole step can be queued."""

    def __init__(self, ranks_on_host: int = 1) -> None:
        self.torch = torch.device("cpu")
        self.ranks_on_host = ranks_on_host

    @property
    def kind(self) -> str:
        return platform.machine()

    def activate(self) -> None:
        """Call on each thread that will use the device."""

    def upload(
        self, values: Sequence[Any] | NDArray[Any], dtype: torch.dtype = torch.int32
    ) -> Tensor:
        return torch.tensor(values, dtype=dtype)

    def download(self, tensor: Tensor) -> Tensor:
        """Copy to the host. The result may be read once a later fence has passed."""
        return tensor

    def empty_on_host(self, *shape: int, dtype: torch.dtype) -> Tensor:
        """Lasting room, that copies from and to the device need not wait for."""
        return torch.empty(shape, dtype=dtype)

    def fence(self) -> Callable[[], None]:
        """Return a function that waits for all the work queued so far."""
        return lambda: None

    def release_unused_memory(self) -> None:
        """Give back what loading used on the way."""

    def memory(self) -> host.Memory:
        """This rank's share of the device's memory."""
        return host.Memory(*(size_bytes // self.ranks_on_host for size_bytes in host.memory()))


class Gpu(Device):
    def __init__(self, index: int, timeout_s: float) -> None:
        super().__init__()
        self.torch = torch.device("cuda", index)
        self._timeout_s = timeout_s
        if problem := gpu_problem(index) or compiler_problem():
            raise StartupError(f"{problem.fact}: {problem.fix}")
        self.activate()

    @property
    def kind(self) -> str:
        return torch.cuda.get_device_name(self.torch)

    def activate(self) -> None:
        torch.cuda.set_device(self.torch)

    def upload(
        self, values: Sequence[Any] | NDArray[Any], dtype: torch.dtype = torch.int32
    ) -> Tensor:
        # PyTorch recycles pinned memory, and not before the copy from it is done.
        return super().upload(values, dtype).pin_memory().to(self.torch, non_blocking=True)

    def download(self, tensor: Tensor) -> Tensor:
        pinned = torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=True)
        return pinned.copy_(tensor, non_blocking=True)

    def empty_on_host(self, *shape: int, dtype: torch.dtype) -> Tensor:
        """It is pinned in place, as `pin_memory` would round its size up to a power of two."""
        if (room := torch.empty(shape, dtype=dtype)).nbytes:
            runtime = torch.cuda.cudart()
            torch.cuda.check_error(runtime.cudaHostRegister(room.data_ptr(), room.nbytes, 0))
        return room

    def fence(self) -> Callable[[], None]:
        event = torch.cuda.Event()
        event.record()

        def wait() -> None:
            """Keeps its own deadline: NCCL's watchdog does not see collectives inside a graph."""
            deadline = time.monotonic() + self._timeout_s
            while not event.query():
                if time.monotonic() > deadline:
                    raise TimeoutError(f"a step did not finish in {self._timeout_s:g} s")
                time.sleep(_POLL_S)

        return wait

    def release_unused_memory(self) -> None:
        torch.cuda.empty_cache()

    def memory(self) -> host.Memory:
        free_bytes, total_bytes = torch.cuda.mem_get_info(self.torch)
        return host.Memory(total_bytes, free_bytes)
