"""The blocks that one sequence holds in the pool of recurrent states.

A state is too large to keep for every 16 tokens. A sequence has one that it overwrites, and leaves
snapshots for the prefix cache at a few block ends: its latest, and where others may go on.
"""

from collections.abc import Collection, Sequence
from typing import NamedTuple

from lockstep.engine.kv_cache.block_pool import BlockPool, Name, PrefixDigests
from lockstep.kernels.layout import BLOCK_TOKENS

_SNAPSHOT_TOKENS = 2048  # apart, for a prefix that is shared for the first time


class StateUpdate(NamedTuple):
    """Where a chunk's first state is, and where to write the state after each number of tokens."""

    source: int
    targets: dict[int, int]


class RecurrentState:
    def __init__(self, pool: BlockPool, unwritten: set[int]) -> None:
        """`unwritten` has the snapshots of all sequences that the step being planned writes."""
        self.pool = pool
        self._unwritten = unwritten
        self._held: dict[int, int] = {}  # by the number of tokens that the state has read
        self._spare: list[int] = []
        self._latest: bytes | None = None  # the snapshot that the next will replace

    @property
    def blocks(self) -> list[int]:
        return [*self._held.values(), *self._spare]

    def longest_hit(self, names: Sequence[Name], last_position: int) -> int:
        return next((n for n in range(len(names), 0, -1) if names[n - 1] in self.pool), 0)

    def can_begin(self, snapshot: Sequence[Name]) -> bool:
        """Not from one that this step writes: the kernels run a step's sequences in no order."""
        found = self.pool.find(snapshot)
        return self._unwritten.isdisjoint(found) and self.pool.can_take(1, found)

    def begin(self, snapshot: Sequence[Name], computed: int) -> None:
        *found, spare = self.pool.take(1, self.pool.find(snapshot)) or []
        self._held, self._spare = {computed: found[0]} if found else {}, [spare]

    def advance(
        self, start: int, stop: int, digests: PrefixDigests | None, resume_points: Collection[int]
    ) -> StateUpdate:
        """Plan a chunk. It needs no new block, and makes snapshots only if there are blocks."""
        source = self._held.pop(start, None)
        self.free_held(start, digests, resume_points)
        is_block_end = digests and start % BLOCK_TOKENS == 0
        if source is not None and not self._spare and is_block_end and self.pool.available:
            self._spare = self.pool.take(1, []) or []
            self._keep(start, source, digests, resume_points)
        if source is not None and self._spare:
            self._held[start] = source  # until this step has read it
        target = self._spare.pop() if self._spare else source
        assert target is not None
        targets = {stop: target}
        if digests:
            spaced = range(start - start % _SNAPSHOT_TOKENS, stop, _SNAPSHOT_TOKENS)
            for position in dict.fromkeys([*resume_points, *spaced]):
                if start < position < stop:
                    targets |= self._snapshot(position, digests)
        self._held |= targets
        return StateUpdate(target if source is None else source, targets)

    def extend(self, computed: int, tokens: int) -> dict[int, int]:
        """A block for the state after each draft token, so that any may be the last accepted."""
        blocks = self.pool.take(tokens - computed, []) or []
        targets = dict(zip(range(computed + 1, tokens + 1), blocks, strict=True))
        self._held |= targets
        return targets

    def set_aside(self, label: str) -> None:
        self.pool.set_aside(self._held[max(self._held)], label)

    def free_held(
        self, known_tokens: int, digests: PrefixDigests | None, resume_points: Collection[int]
    ) -> None:
        """States past `known_tokens` are of rejected drafts, or of tokens not yet drawn."""
        for position, block in sorted(self._held.items()):
            if position <= known_tokens and position % BLOCK_TOKENS == 0:
                self._keep(position, block, digests, resume_points)
            self.pool.release([block])
        self._held = {}

    def _keep(
        self,
        position: int,
        block: int,
        digests: PrefixDigests | None,
        resume_points: Collection[int],
    ) -> None:
        if not digests or self.pool.is_named(block):
            return
        if (digest := digests.of(position // BLOCK_TOKENS - 1)) in self.pool:
            return
        self.pool.publish(block, digest)
        if position not in resume_points and position % _SNAPSHOT_TOKENS:
            if self._latest:
                self.pool.discard(self._latest)
            self._latest = digest

    def _snapshot(self, position: int, digests: PrefixDigests) -> dict[int, int]:
        digest = digests.of(position // BLOCK_TOKENS - 1)
        if digest in self.pool or not (blocks := self.pool.take(1, [])):
            return {}
        self.pool.publish(blocks[0], digest)
        self._unwritten.add(blocks[0])
        return {position: blocks[0]}
