"""An NVIDIA GPU."""

import time
from collections.abc import Callable, Sequence
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

from lockstep.engine.devices import host
from lockstep.engine.devices.device import Device
from lockstep.engine.devices.requirements import compiler_problem, gpu_problem
from lockstep.engine.errors import StartupError

_POLL_S = 50e-6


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

    def memory(self) -> host.Memory:
        free_bytes, total_bytes = torch.cuda.mem_get_info(self.torch)
        return host.Memory(total_bytes, free_bytes)
