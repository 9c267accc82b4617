"""The blocks that one sequence holds in the pool of recurrent states.

A state is too large to keep for every 16 tokens. A sequence has one that it overwrites, and leaves
snapshots for the prefix cache at a few block ends: its latest, and where others may go on.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from lockstep.engine.kv_cache.block_pool import BlockPool, Name, PrefixDigests
from lockstep.kernels.layout import BLOCK_TOKENS

_SNAPSHOT_TOKENS = 2048  # apart, for a prefix that is shared for the first time


class StateUpdate(NamedTuple):
    """Where a chunk's first state is, and where to write the state after each number of tokens."""

    source: int
    targets: dict[int, int]


@dataclass
class Snapshots:
    """What all sequences know of the pool's snapshots, by block."""

    unwritten: set[int] = field(default_factory=set)  # until the step being planned has run
    forks: dict[int, Name] = field(default_factory=dict)  # where two prompts have parted


class RecurrentState:
    def __init__(self, pool: BlockPool, snapshots: Snapshots) -> None:
        self.pool = pool
        self._snapshots = snapshots
        self._held: dict[int, int] = {}  # by the number of tokens that the state has read
        self._spare: list[int] = []
        self._latest: bytes | None = None  # the snapshot that the next will replace
        self._fork = 0
        self._passed: list[Name] = []  # the snapshots of its cached prefix

    @property
    def blocks(self) -> list[int]:
        return [*self._held.values(), *self._spare]

    def longest_hit(self, names: Sequence[Name], last_position: int) -> int:
        return next((n for n in range(len(names), 0, -1) if names[n - 1] in self.pool), 0)

    def can_begin(self, snapshot: Sequence[Name]) -> bool:
        """Not from one that this step writes: the kernels run a step's sequences in no order."""
        found = self.pool.find(snapshot)
        return self._snapshots.unwritten.isdisjoint(found) and self.pool.can_take(1, snapshot)

    def begin(self, prefix: Sequence[Name], computed: int, fork: int) -> None:
        """Go on from the end of `prefix`. Other prompts share this one's first `fork` tokens."""
        self._fork, self._passed = fork, [name for name in prefix if name in self.pool]
        *found, spare = self.pool.take(1, prefix[-1:])
        self._held, self._spare = {computed: found[0]} if found else {}, [spare]

    def advance(
        self, start: int, stop: int, digests: PrefixDigests | None, resume_points: Collection[int]
    ) -> StateUpdate:
        """Plan a chunk. It needs no new block, and makes snapshots only if there are blocks."""
        source = self._held.pop(start, None)
        self._free_held(start, digests, resume_points)
        is_block_end = digests and start % BLOCK_TOKENS == 0
        if source is not None and not self._spare and is_block_end and self.pool.available:
            self._spare = self.pool.take(1)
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
        blocks = self.pool.take(tokens - computed)
        targets = dict(zip(range(computed + 1, tokens + 1), blocks, strict=True))
        self._held |= targets
        return targets

    def set_aside(self, label: str) -> None:
        self.pool.set_aside(self._held[max(self._held)], label)

    def free(
        self, known_tokens: int, digests: PrefixDigests | None, resume_points: Collection[int]
    ) -> None:
        """A chat goes on from its latest turn, so its earlier snapshots are evicted first."""
        self._free_held(known_tokens, digests, resume_points)
        if any(position > self._fork for position in resume_points):
            for name in self._passed:
                for block in self.pool.find([name]):
                    if self._snapshots.forks.get(block) != name:
                        self.pool.demote(block)

    def _free_held(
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
        if digest in self.pool or not (blocks := self.pool.take(1)):
            return {}
        self.pool.publish(blocks[0], digest)
        self._snapshots.unwritten.add(blocks[0])
        if position == self._fork:
            self._snapshots.forks[blocks[0]] = digest
        return {position: blocks[0]}
