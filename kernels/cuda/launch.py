"""A kernel launch as data, so that it can be run, or only compiled."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Launch:
    """A Triton kernel, with its grid and arguments."""

    kernel: Any
    grid: tuple[int, ...]
    arguments: tuple[Any, ...]
    constants: dict[str, Any]

    @property
    def options(self) -> dict[str, Any]:
        # Left to itself, the compiler might fuse a multiply and an add in only one of two variants.
        return self.constants | {"enable_fp_fusion": False}

    def run(self) -> None:
        if all(self.grid):
            self.kernel[self.grid](*self.arguments, **self.options)
