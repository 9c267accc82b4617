"""Stands in for a checkpoint's weights, to measure a model whose files are not at hand."""

from zlib import crc32

import torch
from torch import Tensor

from lockstep.engine.families.stored import Rows


class RandomTensors:
    """Random weights. A tensor's name is its seed, so all ranks hold parts of the same model."""

    def __init__(self, device: torch.device) -> None:
        self.unread: set[str] = set()
        self._generator = torch.Generator(device)

    def __contains__(self, name: str) -> bool:
        return False

    def stored_type(self, name: str) -> torch.dtype:
        return torch.bfloat16

    def integers(self, name: str, count: int) -> Tensor:
        return torch.zeros(count, dtype=torch.int64)

    def read(
        self,
        name: str,
        shape: tuple[int, ...],
        rows: slice | Rows,
        columns: slice,
        dtype: torch.dtype | None,
    ) -> Tensor:
        tensor = torch.empty(shape, dtype=torch.bfloat16, device=self._generator.device)
        mean, deviation = (1, 0.1) if len(shape) == 1 else (0, shape[1] ** -0.5)
        tensor.normal_(mean, deviation, generator=self._generator.manual_seed(crc32(name.encode())))
        part = tensor[rows]
        return (part[:, columns] if part.dim() > 1 else part).to(dtype or tensor.dtype)
