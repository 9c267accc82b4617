"""How a model's layers, and their columns, are divided among its ranks.

Every matrix is divided by its outputs, never by its inputs. Each output is then summed whole on
one rank, in the order that a lone rank would use, so the number of ranks changes no bit.

Without exactness, the matrices that write to the residual stream are divided by their inputs
instead, which halves the number of collectives.
"""

from dataclasses import dataclass

_ALIGNMENT = 32  # shares start on a whole panel of packed weights


@dataclass(frozen=True)
class Split:
    """Columns divided among ranks. Shares may be uneven, and some may be empty."""

    edges: tuple[int, ...]  # rank r has the columns from edges[r] to edges[r + 1]
    rank: int

    @classmethod
    def regular(cls, total: int, unit: int, rank: int, size: int) -> "Split":
        """Divide `total` in whole units. Each rank takes the widest share, until none is left."""
        share = -(-total // (unit * size)) * unit
        return cls(tuple(min(total, part * share) for part in range(size + 1)), rank)

    @property
    def size(self) -> int:
        return len(self.edges) - 1

    @property
    def total(self) -> int:
        return self.edges[-1]

    @property
    def widest(self) -> int:
        return self.edges[1]

    @property
    def is_regular(self) -> bool:
        """Whether column `c` is in the share of rank `c // widest`, as kernels can work out."""
        return self == Split.regular(self.total, self.widest, self.rank, self.size)

    @property
    def mine(self) -> slice:
        return slice(self.edges[self.rank], self.edges[self.rank + 1])

    @property
    def width(self) -> int:
        return self.edges[self.rank + 1] - self.edges[self.rank]


@dataclass(frozen=True)
class Stage:
    """A pipeline stage: a run of layers. The default has them all."""

    start: int = 0
    stop: int | None = None  # None for the last stage, which has the output head

    @property
    def is_first(self) -> bool:
        return self.start == 0

    @property
    def is_last(self) -> bool:
        return self.stop is None


@dataclass(frozen=True)
class Shard:
    """One rank's stage, and its place among that stage's ranks. The default is the whole model."""

    rank: int = 0
    size: int = 1
    splits_inputs: bool = False
    stage: Stage = Stage()
    has_whole_experts: bool = False

    @property
    def is_gathered(self) -> bool:
        """Whether ranks gather each other's columns in every layer."""
        return self.size > 1 and not self.splits_inputs

    def columns(self, total: int) -> Split:
        return Split.regular(total, _ALIGNMENT, self.rank, self.size)

    def heads(self, count: int, head_size: int) -> Split:
        """Divide heads as evenly as can be, so that they tend to stay within their KV group."""
        edges = (-(-count * part // self.size) * head_size for part in range(self.size + 1))
        return Split(tuple(edges), self.rank)

    def experts(self, count: int) -> tuple[range, "Shard"]:
        """The experts of which this rank has a part, and which part."""
        if self.has_whole_experts:
            return range(count)[self.heads(count, 1).mine], WHOLE
        return range(count), self

    def key_heads(self, count: int, key_count: int) -> range:
        """Which of `key_count` heads this rank's share of `count` heads reads."""
        mine, group_size = self.heads(count, 1).mine, count // key_count
        first = mine.start // group_size
        return range(first, -(-mine.stop // group_size) if mine.stop > mine.start else first)


WHOLE = Shard()
