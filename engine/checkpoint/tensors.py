"""Reads parts of tensors from mapped files, so that a rank touches only its own shard."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from lockstep.engine.errors import StartupError
from lockstep.engine.families.stored import Rows

ALL = slice(None)
FLOAT_TYPES = (torch.float32, torch.float16, torch.bfloat16)


class TensorSource(Protocol):
    """Where a loader reads tensors from, by name."""

    unread: set[str]

    def __contains__(self, name: str) -> bool: ...

    def stored_type(self, name: str) -> torch.dtype: ...

    def read(
        self,
        name: str,
        shape: tuple[int, ...],
        rows: slice | Rows,
        columns: slice,
        dtype: torch.dtype | None,
    ) -> Tensor:
        """Part of a tensor that must have `shape`. `dtype` None keeps the stored type."""

    def integers(self, name: str, count: int) -> Tensor:
        """A vector of int64, or zeros if there is none."""


@dataclass(frozen=True)
class Pieces:
    """A tensor that a checkpoint may have cut, along `axis`, among several files."""

    path: Path  # the file, or the folder of the files
    map: Callable[[], list[Tensor]]  # reads nothing until the tensors are touched
    axis: int = 0
    stored_name: str | None = None  # if it is viewed under another
    is_viewed: bool = False  # whether it was stored as a spec expects it, whatever the layout


class TensorFiles:
    def __init__(self, folder: Path, tensors: dict[str, Pieces]) -> None:
        self._folder = folder
        self._tensors = tensors
        self.unread = set(tensors)

    def __contains__(self, name: str) -> bool:
        return name in self._tensors

    def stored_type(self, name: str) -> torch.dtype:
        return self._map(name)[0].dtype

    def read(
        self,
        name: str,
        shape: tuple[int, ...],
        rows: slice | Rows,
        columns: slice,
        dtype: torch.dtype | None,
    ) -> Tensor:
        pieces = self._map(name)
        path, axis = self._tensors[name].path, self._tensors[name].axis
        found = list(pieces[0].shape)
        if len(pieces) > 1:
            found[axis] = sum(piece.shape[axis] for piece in pieces)
        if tuple(found) != shape:
            hint = "; is a shard missing?" if path.is_dir() else ""
            raise self.fault(
                name, f"has shape {tuple(found)}, but the config implies {shape}{hint}"
            )

        tensor = _take(pieces, axis, rows)
        tensor = tensor[:, columns] if tensor.dim() > 1 else tensor
        self.unread.discard(name)
        if not is_finite(tensor):
            raise self.fault(name, "holds a NaN or an infinity")
        if dtype not in (None, tensor.dtype) and not is_finite(tensor := tensor.to(dtype)):
            raise self.fault(name, f"holds values too large for {dtype}")
        return (
            tensor
            if tensor.stride(-1) == 1
            else tensor.clone(memory_format=torch.contiguous_format)
        )

    def integers(self, name: str, count: int) -> Tensor:
        if name not in self:
            return torch.zeros(count, dtype=torch.int64)
        if (vector := self.whole(name, (torch.int64, torch.int32))).shape != (count,):
            raise self.fault(
                name, f"has shape {tuple(vector.shape)}, but the config implies ({count},)"
            )
        return vector.long()

    def whole(self, name: str, types: tuple[torch.dtype, ...] = FLOAT_TYPES) -> Tensor:
        """A tensor that is in one piece: mapped, and with no value checked."""
        (tensor,) = self._map(name, types)
        self.unread.discard(name)
        return tensor

    def peek(self, name: str) -> Tensor:
        """A tensor's type and shape, whatever they are. It does not count as read."""
        return self._map(name, types=None)[0]

    def fault(self, name: str, problem: str) -> StartupError:
        pieces = self._tensors[name]
        return StartupError(f"{pieces.path}: {pieces.stored_name or name} {problem}")

    def _map(self, name: str, types: tuple[torch.dtype, ...] | None = FLOAT_TYPES) -> list[Tensor]:
        if name not in self:
            raise StartupError(f"the weights in {self._folder} lack the tensor {name}")
        pieces = self._tensors[name].map()
        if types and (stored := pieces[0].dtype) not in types:
            raise self.fault(name, f"has the unsupported type {stored}")
        return pieces


def _take(pieces: list[Tensor], axis: int, rows: slice | Rows) -> Tensor:
    if len(pieces) == 1:
        return pieces[0][rows]
    if axis == 1:
        return torch.cat([piece[rows] for piece in pieces], dim=1)
    wanted = np.arange(sum(map(len, pieces)))[rows]
    taken, start = pieces[0].new_empty(len(wanted), *pieces[0].shape[1:]), 0
    for piece in pieces:
        (here,) = np.nonzero((wanted >= start) & (wanted < start + len(piece)))
        taken[here] = piece[wanted[here] - start]
        start += len(piece)
    return taken


def is_finite(tensor: Tensor) -> bool:
    """The extremes show a NaN or an infinity, with no mask the size of the tensor."""
    return tensor.numel() == 0 or all(extreme.isfinite() for extreme in tensor.aminmax())
