"""The blocks that one sequence holds in a pool of keys and values."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

from lockstep.engine.kv_cache.block_pool import BlockPool, Name, PrefixDigests
from lockstep.kernels.layout import BLOCK_TOKENS, blocks_for


class TableUpdate(NamedTuple):
    """What the ranks have yet to hear of a block table: its entries from `first` on."""

    first: int
    blocks: list[int]

    def then(self, later: "TableUpdate") -> "TableUpdate":
        return self._replace(blocks=self.blocks + later.blocks)


class BlockTable:
    """A sequence's blocks, in order. Under a sliding window it holds only the latest."""

    def __init__(self, pool: BlockPool, window: int | None = None) -> None:
        self.pool, self.window = pool, window
        self.first = 0  # the place in the sequence of `blocks[0]`
        self.blocks: list[int] = []
        self._published = self._sent = 0  # the places up to which each has been done

    @property
    def end(self) -> int:
        return self.first + len(self.blocks)

    def first_visible(self, position: int) -> int:
        """The place of the oldest block that the token at `position` reads."""
        return max(0, position - self.window + 1) // BLOCK_TOKENS if self.window else 0

    def longest_hit(self, names: Sequence[Name], last_position: int) -> int:
        """The most of `names` after which every block that the next token reads is cached."""
        count = place = len(names)
        while place > self.first_visible(min(count * BLOCK_TOKENS, last_position)):
            place -= 1
            if names[place] not in self.pool:
                count = place
        return count

    def can_begin(self, shared: Sequence[Name], computed: int, tokens: int) -> bool:
        read = shared[self.first_visible(computed) :]
        return self.pool.can_take(blocks_for(tokens) - len(shared), read)

    def begin(
        self, shared: Sequence[Name], copied: Name | None, computed: int, tokens: int
    ) -> None:
        """Hold the `shared` blocks that are still read after `computed`, and room for `tokens`."""
        self.first = self._sent = min(self.first_visible(computed), len(shared))
        self._published = len(shared)
        sources = self.pool.find([copied] if copied else [])  # before `take` can evict it
        self.blocks = self.pool.take(blocks_for(tokens) - len(shared), shared[self.first :])
        for source in sources:
            self.pool.copy(source, self.blocks[computed // BLOCK_TOKENS - self.first])

    def can_extend(self, tokens: int) -> bool:
        return blocks_for(tokens) - self.end <= self.pool.available

    def extend(self, tokens: int) -> None:
        if (missing := blocks_for(tokens) - self.end) > 0:
            self.blocks += self.pool.take(missing)

    def slide(self, computed: int, resume_points: Collection[int]) -> None:
        """Free the blocks behind the window. Those that no likely hit needs are evicted first."""
        passed = self.first_visible(computed) - self.first
        for place, block in enumerate(self.blocks[: max(passed, 0)], self.first):
            self.pool.release([block])
            if not any(
                self.first_visible(at) <= place < at // BLOCK_TOKENS for at in resume_points
            ):
                self.pool.demote(block)
            self.first += 1
        del self.blocks[: max(passed, 0)]

    def publish(self, digests: PrefixDigests, tokens: int) -> None:
        """Offer the prefix cache the blocks that the first `tokens` fill."""
        for place in range(max(self._published, self.first), tokens // BLOCK_TOKENS):
            self.pool.publish(self.blocks[place - self.first], digests.of(place))
        self._published = max(self._published, tokens // BLOCK_TOKENS)

    def take_update(self) -> TableUpdate:
        update = TableUpdate(self._sent, self.blocks[self._sent - self.first :])
        self._sent = self.end
        return update

    def set_aside(self, label: str) -> None:
        self.pool.set_aside(self.blocks[-1], label)

    def free(self) -> None:
        self.pool.release(self.blocks)
