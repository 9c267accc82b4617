"""The scheduler's one way to the KV cache: prefix lookup, allocation and release."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from lockstep.engine.kv_cache.block_pool import BlockPool, Name, PrefixDigests
from lockstep.engine.kv_cache.spec import CacheGroups
from lockstep.kernels.layout import BLOCK_TOKENS, blocks_for


@dataclass
class BlockTable:
    """The blocks that one sequence holds, in order."""

    blocks: list[int] = field(default_factory=list)
    published: int = 0  # leading blocks that the prefix cache has been offered
    copied_block: int | None = None  # what the first unshared block must be filled from
    sent: int = 0  # leading blocks that the ranks know of

    def take_update(self) -> tuple[int, list[int], int | None]:
        """What the ranks have yet to hear: where the new blocks go, those blocks, and any copy."""
        update = self.sent, self.blocks[self.sent :], self.copied_block
        self.sent, self.copied_block = len(self.blocks), None
        return update


class KVCacheManager:
    """Hands out the blocks of all cache groups.

    Every group keeps whole prefixes, so a block's number names one block in each, and whatever
    shares, copies or frees it does so in all of them.
    """

    def __init__(self, groups: CacheGroups, blocks: int) -> None:
        self.pool = BlockPool(blocks)
        self.can_roll_back = all(group.can_roll_back for group in groups)

    @property
    def capacity_tokens(self) -> int:
        return self.pool.size * BLOCK_TOKENS

    @property
    def held_tokens(self) -> int:
        return (self.pool.size - self.pool.available) * BLOCK_TOKENS

    def watch(self, on_change: Callable[[bytes, bool], None]) -> None:
        """Report each prefix digest that enters or leaves the cache."""
        self.pool.on_change = on_change

    def missing_blocks(self, tokens: int) -> int:
        """How many more would have to be free for a new sequence that shares none."""
        return blocks_for(tokens) - self.pool.available

    def find_prefix(self, names: Iterable[Name]) -> list[int]:
        """The blocks that store the longest leading run of `names`."""
        return self.pool.find(names)

    def allocate(self, tokens: int, prefix: list[int], sharable: int) -> BlockTable | None:
        """Room for `tokens`, or None. Of `prefix`, a block past the `sharable` ones is copied."""
        shared = prefix[:sharable]
        if (blocks := self.pool.take(blocks_for(tokens) - len(shared), shared)) is None:
            return None
        return BlockTable(blocks, len(shared), prefix[-1] if len(prefix) > sharable else None)

    def extend(self, table: BlockTable, tokens: int) -> bool:
        """Make room for `tokens` in all, if there is that much to spare."""
        if (missing := blocks_for(tokens) - len(table.blocks)) <= 0:
            return True
        table.blocks += (blocks := self.pool.take(missing, []) or [])
        return bool(blocks)

    def publish(self, table: BlockTable, digests: PrefixDigests, tokens: int) -> None:
        """Offer the prefix cache the blocks that the first `tokens` fill."""
        for index in range(table.published, tokens // BLOCK_TOKENS):
            self.pool.publish(table.blocks[index], digests.of(index))
        table.published = tokens // BLOCK_TOKENS

    def keep_last_block(self, table: BlockTable, label: str) -> None:
        """Let a part-filled block be found by `label`, until it is discarded or evicted."""
        self.pool.set_aside(table.blocks[-1], label)

    def discard(self, label: str) -> None:
        self.pool.discard(label)

    def free(self, table: BlockTable) -> None:
        self.pool.release(table.blocks)
