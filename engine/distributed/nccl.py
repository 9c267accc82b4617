"""A bare NCCL communicator, which is what TRL broadcasts weights through.

`torch.distributed` cannot join one, and `torch.cuda.nccl.init_rank` cannot read its id.
"""

import ctypes
from ctypes import byref, c_size_t, c_void_p
from typing import Any

import torch
from torch import Tensor

from lockstep.engine.errors import StartupError

ID_BYTES = 128
_UINT8, _FLOAT32, _SUM = 1, 7, 0  # as in nccl.h


class _UniqueId(ctypes.Structure):
    _fields_ = [("internal", ctypes.c_ubyte * ID_BYTES)]


def _call(function: str, *arguments: Any) -> None:
    library = ctypes.CDLL("libnccl.so.2")  # the one that PyTorch has loaded
    if status := getattr(library, function)(*arguments):
        library.ncclGetErrorString.restype = ctypes.c_char_p
        raise StartupError(f"{function}: {library.ncclGetErrorString(status).decode()}")


def new_unique_id() -> bytes:
    _call("ncclGetUniqueId", byref(unique_id := _UniqueId()))
    return bytes(unique_id)


class Communicator:
    """On the current GPU. Its operations are queued on the current stream."""

    def __init__(self, unique_id: bytes, rank: int, size: int) -> None:
        self._handle = c_void_p()
        _call(
            "ncclCommInitRank",
            byref(self._handle),
            size,
            _UniqueId.from_buffer_copy(unique_id),
            rank,
        )

    def all_reduce(self, floats: Tensor) -> None:
        self._in_place("ncclAllReduce", floats, _FLOAT32, _SUM)

    def broadcast(self, content: Tensor) -> None:
        """Bytes, from rank 0."""
        self._in_place("ncclBroadcast", content, _UINT8, 0)

    def abort(self) -> None:
        _call("ncclCommAbort", self._handle)

    def _in_place(self, function: str, tensor: Tensor, *arguments: int) -> None:
        data, stream = (
            c_void_p(tensor.data_ptr()),
            c_void_p(torch.cuda.current_stream().cuda_stream),
        )
        _call(function, data, data, c_size_t(tensor.numel()), *arguments, self._handle, stream)
