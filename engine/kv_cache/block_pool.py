"""Who holds each block of the KV cache, and which prefix it stores."""

from array import array
from collections import OrderedDict
from collections.abc import Callable, Iterable
from hashlib import blake2b

from lockstep.engine.request import Image
from lockstep.kernels.layout import BLOCK_TOKENS

Name = bytes | str
"""A full block's digest, or the label of a part-filled block that has been set aside."""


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
    """The cache's blocks. Each is blank, held by sequences, or idle: unheld but worth keeping."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.on_change: Callable[[bytes, bool], None] = lambda digest, is_cached: None
        self._holders = [0] * size
        self._blank = list(reversed(range(size)))  # a stack, so that memory in use stays compact
        self._idle: OrderedDict[int, None] = OrderedDict()  # least recently used first
        self._block_of: dict[Name, int] = {}
        self._name_of: dict[int, Name] = {}

    @property
    def available(self) -> int:
        return len(self._blank) + len(self._idle)

    def holders(self, block: int) -> int:
        return self._holders[block]

    def find(self, names: Iterable[Name]) -> list[int]:
        """The blocks that store the longest leading run of `names`."""
        blocks = []
        for name in names:
            if name not in self._block_of:
                break
            blocks.append(self._block_of[name])
        return blocks

    def __contains__(self, name: Name) -> bool:
        return name in self._block_of

    def is_named(self, block: int) -> bool:
        return block in self._name_of

    def can_take(self, count: int, shared: list[int]) -> bool:
        return count + sum(block in self._idle for block in shared) <= self.available

    def take(self, count: int, shared: list[int]) -> list[int] | None:
        """Hold `shared` and `count` blank blocks, or nothing if there are too few."""
        if not self.can_take(count, shared):
            return None
        for block in shared:
            self._idle.pop(block, None)
        blocks = shared + [
            self._blank.pop() if self._blank else self._evict() for _ in range(count)
        ]
        for block in blocks:
            self._holders[block] += 1
        return blocks

    def publish(self, block: int, digest: bytes) -> None:
        if digest not in self._block_of:
            self._block_of[digest] = block
            self._name_of[block] = digest
            self.on_change(digest, True)

    def set_aside(self, block: int, label: str) -> None:
        """Let a held block idle once it is released, until it is discarded or evicted."""
        self._block_of[label], self._name_of[block] = block, label

    def discard(self, name: Name) -> None:
        """Forget a name. Its block becomes blank once nobody holds it."""
        if (block := self._block_of.pop(name, None)) is not None:
            del self._name_of[block]
            if block in self._idle:
                del self._idle[block]
                self._blank.append(block)

    def reset(self) -> None:
        """Forget every name."""
        for name in list(self._block_of):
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
                self._idle[block] = None
            else:
                self._blank.append(block)

    def demote(self, block: int) -> None:
        """If the block is idle, make it the next to be evicted."""
        if block in self._idle:
            self._idle.move_to_end(block, last=False)

    def _evict(self) -> int:
        block, _ = self._idle.popitem(last=False)
        del self._block_of[name := self._name_of.pop(block)]
        if isinstance(name, bytes):
            self.on_change(name, False)
        return block
