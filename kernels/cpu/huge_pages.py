"""Memory for weights and the cache. A step reads it all, so small pages would each miss the TLB."""

import ctypes
import math
import mmap
import weakref
from contextlib import suppress

import torch
from torch import Tensor

_SLAB_BYTES = 64 * 2**20


class HugePages:
    """An allocator. Tensors lie end to end in slabs, since most are smaller than one huge page."""

    def __init__(self) -> None:
        self._slab = _map(_SLAB_BYTES)
        self._used_bytes = 0

    def empty(self, *shape: int, dtype: torch.dtype) -> Tensor:
        count = math.prod(shape)
        if count == 0:
            return torch.empty(shape, dtype=dtype)
        size = -(-count * dtype.itemsize // mmap.PAGESIZE) * mmap.PAGESIZE
        if size > _SLAB_BYTES // 4:
            return self.apart(*shape, dtype=dtype)
        _release_heap()
        return torch.frombuffer(self._cut(size), dtype=dtype, count=count).view(shape)

    def apart(self, *shape: int, dtype: torch.dtype) -> Tensor:
        """A tensor on pages of its own."""
        _release_heap()
        return torch.frombuffer(_map(math.prod(shape) * dtype.itemsize), dtype=dtype).view(shape)

    def _cut(self, size: int) -> memoryview:
        if self._used_bytes + size > _SLAB_BYTES:
            self._slab, self._used_bytes = _map(_SLAB_BYTES), 0
        start, self._used_bytes = self._used_bytes, self._used_bytes + size
        piece = memoryview(self._slab)[start : start + size]
        # Its pages go back when its tensor does, but not at exit, when a step may still be running.
        weakref.finalize(piece, self._slab.madvise, mmap.MADV_DONTNEED, start, size).atexit = False
        return piece


def _release_heap() -> None:
    """Loading frees copies as large as the weights, which malloc would keep and we cannot reuse."""
    with suppress(AttributeError):  # only glibc has it
        ctypes.CDLL(None).malloc_trim(0)


def _map(size: int) -> mmap.mmap:
    memory = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
    with suppress(AttributeError, OSError):  # not every system has huge pages
        memory.madvise(mmap.MADV_HUGEPAGE)
    return memory
