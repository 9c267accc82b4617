"""Reads rows of tensors from safetensors files, so that a rank touches only its own shard."""

from pathlib import Path
from typing import Any, Protocol

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from lockstep.engine.checkpoint.files import weight_files
from lockstep.engine.errors import StartupError

_FLOAT_TYPES = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}

Index = slice | tuple[slice, slice]


class TensorSource(Protocol):
    unread: set[str]

    def __contains__(self, name: str) -> bool: ...

    def stored_type(self, name: str) -> torch.dtype: ...

    def read(
        self, name: str, shape: tuple[int, ...], part: Index, dtype: torch.dtype | None
    ) -> Tensor:
        """Part of a tensor that must have `shape`. `dtype` None keeps the stored type."""


class TensorFiles:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._file_of: dict[str, Path] = {}
        for path in weight_files(folder):
            with _open(path) as file:
                self._file_of |= dict.fromkeys(file.keys(), path)
        self.unread = set(self._file_of)

    def __contains__(self, name: str) -> bool:
        return name in self._file_of

    def stored_type(self, name: str) -> torch.dtype:
        path = self._path_of(name)
        with _open(path) as file:
            if (stored := file.get_slice(name).get_dtype()) not in _FLOAT_TYPES:
                raise StartupError(f"{path}: {name} has the unsupported type {stored}")
        return _FLOAT_TYPES[stored]

    def read(
        self, name: str, shape: tuple[int, ...], part: Index, dtype: torch.dtype | None
    ) -> Tensor:
        """The file stays mapped only while the result lives."""
        path, stored_type = self._path_of(name), self.stored_type(name)
        with _open(path) as file:
            stored = file.get_slice(name)
            if (found := tuple(stored.get_shape())) != shape:
                raise StartupError(
                    f"{path}: {name} has shape {found}, but config.json implies {shape}"
                )
            tensor: Tensor = stored[:][part]
        self.unread.discard(name)
        if not _is_finite(tensor):
            raise StartupError(f"{path}: {name} holds a NaN or an infinity")
        if dtype not in (None, stored_type) and not _is_finite(tensor := tensor.to(dtype)):
            raise StartupError(f"{path}: {name} holds values too large for {dtype}")
        return tensor

    def _path_of(self, name: str) -> Path:
        if name not in self:
            raise StartupError(f"the weights in {self._folder} lack the tensor {name}")
        return self._file_of[name]


def _open(path: Path) -> Any:
    try:
        return safe_open(path, framework="pt")
    except SafetensorError as error:
        raise StartupError(f"{path} is truncated or damaged: {error}") from error


def _is_finite(tensor: Tensor) -> bool:
    """The extremes show a NaN or an infinity, with no mask the size of the tensor."""
    return tensor.numel() == 0 or all(extreme.isfinite() for extreme in tensor.aminmax())
