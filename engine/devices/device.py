"""The CPU, which is also the pattern for other devices."""

import platform
from collections.abc import Callable, Sequence
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

from lockstep.engine.devices import host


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

    def fence(self) -> Callable[[], None]:
        """Return a function that waits for all the work queued so far."""
        return lambda: None

    def memory(self) -> host.Memory:
        """This rank's share of the device's memory."""
        return host.Memory(*(size_bytes // self.ranks_on_host for size_bytes in host.memory()))
