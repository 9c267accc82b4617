"""The facts about a GPU that choose tiles and grids. None of them changes a bit of any result."""

from typing import NamedTuple

import torch


class Hardware(NamedTuple):
    name: str
    capability: int  # as in sm_90
    multiprocessors: int

    @classmethod
    def of(cls, device: torch.device) -> "Hardware":
        if device.type != "cuda":
            return INTERPRETER
        gpu = torch.cuda.get_device_properties(device)
        return cls(gpu.name, 10 * gpu.major + gpu.minor, gpu.multi_processor_count)

    @property
    def has_tma(self) -> bool:
        """Hopper and data-centre Blackwell, which also have the shared memory to make use of it."""
        return 90 <= self.capability < 110


INTERPRETER = Hardware("the interpreter", capability=90, multiprocessors=4)
"""A very small Hopper, so that small tests reach TMA and the loops of persistent kernels."""
