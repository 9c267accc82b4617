"""Which adapter each slot holds, and who is using it."""

from collections import Counter, OrderedDict


class AdapterPool:
    """A running sequence holds its adapter's slot. Of the free ones, the stalest is taken first."""

    def __init__(self, count: int) -> None:
        self._count = count
        self._slot_of: OrderedDict[str, int] = OrderedDict()  # by digest, the stalest first
        self._holders = Counter[str]()

    @property
    def resident(self) -> tuple[str, ...]:
        return tuple(self._slot_of)

    def can_hold(self, adapter: str) -> bool:
        return not adapter or adapter in self._holders or len(self._holders) < self._count

    def hold(self, adapter: str) -> tuple[int, str] | None:
        """Its slot and its digest, as a `Span` has them. The base model needs none."""
        if not adapter:
            return None
        if adapter not in self._slot_of:
            slot = len(self._slot_of)
            if slot == self._count:
                slot = self._slot_of.pop(
                    next(it for it in self._slot_of if it not in self._holders)
                )
            self._slot_of[adapter] = slot
        self._holders[adapter] += 1
        return self._slot_of[adapter], adapter

    def release(self, adapter: str) -> None:
        if adapter:
            self._holders -= Counter([adapter])
            self._slot_of.move_to_end(adapter)
