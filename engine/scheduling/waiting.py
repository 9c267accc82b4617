"""The order in which sequences get a slot."""

import heapq
from collections.abc import Iterator

from lockstep.engine.scheduling.sequence import Sequence


class WaitingQueue:
    """Sequences by priority; then those that have begun; then by arrival. Iterates over ids."""

    def __init__(self) -> None:
        self._sequences: dict[str, Sequence] = {}
        self._heap: list[tuple[tuple[int, bool, int], str]] = []  # also of some that have left

    def __len__(self) -> int:
        return len(self._sequences)

    def __iter__(self) -> Iterator[str]:
        return iter(self._sequences)

    def get(self, request_id: str) -> Sequence | None:
        return self._sequences.get(request_id)

    @property
    def first(self) -> Sequence:
        while True:
            place, request_id = self._heap[0]
            if (sequence := self.get(request_id)) and sequence.place == place:
                return sequence
            heapq.heappop(self._heap)

    def add(self, sequence: Sequence) -> None:
        heapq.heappush(self._heap, (sequence.place, sequence.request.id))
        self._sequences[sequence.request.id] = sequence

    def discard(self, request_id: str) -> None:
        self._sequences.pop(request_id, None)
        if len(self._heap) > 2 * len(self._sequences):
            self._heap = [(each.place, name) for name, each in self._sequences.items()]
            heapq.heapify(self._heap)
