"""Who holds each block of the KV cache, and which prefix it stores."""

from array import array
from collections import OrderedDict
from collections.abc import Callable, Iterable, Sequence
from hashlib import blake2b
from typing import Literal, NamedTuple

from lockstep.engine.kv_cache.host_tier import HostTier
from lockstep.engine.kv_cache.spec import FULL, Pool
from lockstep.engine.request import Image
from lockstep.kernels.layout import BLOCK_TOKENS

Name = bytes | str
"""A full block's digest, or the label of a part-filled block that has been set aside."""


class BlockMove(NamedTuple):
    """A copy that every rank makes before a step: within the cache, to the host, or from it."""

    kind: Literal["copy", "offload", "restore"]
    pool: Pool
    source: int
    target: int


class PrefixDigests:
    """Names each full block of `tokens` by the salt, and every token and image up to its end."""

    def __init__(self, salt: str, tokens: "array[int]", images: Iterable[Image] = ()) -> None:
        """`tokens` may grow."""
        self._tokens = tokens
        self._digests = [blake2b(salt.encode(), digest_size=16).digest()]
        self._images: dict[int, bytes] = {}  # by the block in which they begin
        for image in images:
            block = image.starts[0] // BLOCK_TOKENS
            self._images[block] = self._images.get(block, b"") + image.digest

    def of(self, block: int) -> bytes:
        while (next_block := len(self._digests) - 1) <= block:
            tokens = self._tokens[next_block * BLOCK_TOKENS : (next_block + 1) * BLOCK_TOKENS]
            content = self._digests[-1] + tokens.tobytes() + self._images.get(next_block, b"")
            self._digests.append(blake2b(content, digest_size=16).digest())
        return self._digests[block + 1]

    def adopt(self, other: "PrefixDigests", blocks: int) -> None:
        """Save hashing the first `blocks`, which `other` has in common with these tokens."""
        other.of(blocks - 1)
        self._digests = other._digests[: blocks + 1]


class BlockPool:
    """The cache's blocks. Each is blank, held by sequences, or idle: unheld but worth keeping.

    An idle one that is evicted goes to the host tier, and is restored when it is next taken.
    """

    def __init__(
        self, size: int, host_size: int = 0, pool: Pool = FULL, moves: list[BlockMove] | None = None
    ) -> None:
        """It adds to `moves` the copies that its decisions call for."""
        self.size, self.host = size, HostTier(host_size)
        self._pool, self._moves = pool, [] if moves is None else moves
        self.on_change: Callable[[bytes, bool], None] = lambda digest, is_cached: None
        self._holders = [0] * size
        self._blank = list(reversed(range(size)))  # a stack, so that memory in use stays compact
        self._idle: OrderedDict[int, bool] = OrderedDict()  # stalest first: is it worth offloading?
        self._block_of: dict[Name, int] = {}
        self._name_of: dict[int, Name] = {}

    @property
    def available(self) -> int:
        return len(self._blank) + len(self._idle)

    def holders(self, block: int) -> int:
        return self._holders[block]

    def find(self, names: Iterable[Name]) -> list[int]:
        """The blocks of those `names` that are on the device."""
        return [self._block_of[name] for name in names if name in self._block_of]

    def __contains__(self, name: Name) -> bool:
        return name in self._block_of or name in self.host

    def is_named(self, block: int) -> bool:
        return block in self._name_of

    def can_take(self, count: int, shared: Sequence[Name] = ()) -> bool:
        held = sum(block not in self._idle for block in self.find(shared))
        return count + len(shared) - held <= self.available

    def take(self, count: int, shared: Sequence[Name] = ()) -> list[int]:
        """Hold the blocks named `shared` and `count` blank ones, or none if there are too few."""
        if not self.can_take(count, shared):
            return []
        for block in self.find(shared):
            self._idle.pop(block, None)
        slots = {name: self.host.withdraw(name) for name in shared if name in self.host}
        for name, slot in slots.items():
            self._name(block := self._new_block(), name)
            self._moves.append(BlockMove("restore", self._pool, slot, block))
            self.host.free(slot)
        blocks = self.find(shared) + [self._new_block() for _ in range(count)]
        for block in blocks:
            self._holders[block] += 1
        return blocks

    def copy(self, source: int, target: int) -> None:
        self._moves.append(BlockMove("copy", self._pool, source, target))

    def publish(self, block: int, digest: bytes) -> None:
        if digest not in self._block_of:
            self.host.discard(digest)
            self._name(block, digest)
            self.on_change(digest, True)

    def set_aside(self, block: int, label: str) -> None:
        """Let a held block idle once it is released, until it is discarded or evicted."""
        self._name(block, label)

    def discard(self, name: Name) -> None:
        """Forget a name. Its block becomes blank once nobody holds it."""
        self.host.discard(name)
        if (block := self._block_of.pop(name, None)) is not None:
            del self._name_of[block]
            if block in self._idle:
                del self._idle[block]
                self._blank.append(block)

    def reset(self) -> None:
        """Forget every name."""
        for name in [*self._block_of, *self.host]:
            self.discard(name)
            if isinstance(name, bytes):
                self.on_change(name, False)

    def release(self, blocks: list[int]) -> None:
        # Last first: a prefix's later blocks are useless without its earlier ones.
        for block in reversed(blocks):
            self._holders[block] -= 1
            if self._holders[block] > 0:
                continue
            if block in self._name_of:
                self._idle[block] = True
            else:
                self._blank.append(block)

    def demote(self, block: int) -> None:
        """If the block is idle, make it the next to be evicted, and not to the host."""
        if block in self._idle:
            self._idle[block] = False
            self._idle.move_to_end(block, last=False)

    def _name(self, block: int, name: Name) -> None:
        self._block_of[name], self._name_of[block] = block, name

    def _new_block(self) -> int:
        if self._blank:
            return self._blank.pop()
        block, is_worth_offloading = self._idle.popitem(last=False)
        del self._block_of[name := self._name_of.pop(block)]
        lost: Name | None = name
        if is_worth_offloading and isinstance(name, bytes) and self.host.can_add:
            slot, lost = self.host.add(name)
            self._moves.append(BlockMove("offload", self._pool, block, slot))
        if isinstance(lost, bytes):
            self.on_change(lost, False)
        return block
