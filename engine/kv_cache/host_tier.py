"""Which slot of host memory keeps each block that a pool has evicted."""

from collections import OrderedDict
from collections.abc import Iterator


class HostTier:
    """Names and their slots, the oldest first. A block is here or on the device, never both."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.restored = 0  # blocks, ever
        self._slot_of: OrderedDict[bytes | str, int] = OrderedDict()
        self._blank = list(reversed(range(size)))

    def __len__(self) -> int:
        return len(self._slot_of)

    def __iter__(self) -> Iterator[bytes | str]:
        return iter(self._slot_of)

    def __contains__(self, name: bytes | str) -> bool:
        return name in self._slot_of

    @property
    def can_add(self) -> bool:
        return bool(self._blank or self._slot_of)

    def add(self, name: bytes) -> tuple[int, bytes | str | None]:
        """Its slot, and the name that was evicted for it, if one was."""
        evicted, slot = (None, self._blank.pop()) if self._blank else self._slot_of.popitem(False)
        self._slot_of[name] = slot
        return slot, evicted

    def withdraw(self, name: bytes | str) -> int:
        """Its slot, which stays as it is until it is freed."""
        self.restored += 1
        return self._slot_of.pop(name)

    def free(self, slot: int) -> None:
        self._blank.append(slot)

    def discard(self, name: bytes | str) -> None:
        if name in self._slot_of:
            self.free(self._slot_of.pop(name))
