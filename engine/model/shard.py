"""One rank's part of a model.

Every matrix is divided by its outputs, never by its inputs. Each output is then summed whole on
one rank, in the order that a lone rank would use, so the number of ranks changes no bit.

Without exactness, the two matrices that write to the residual stream are divided by their inputs
instead, which halves the number of collectives.
"""

from dataclasses import dataclass
from itertools import pairwise

from lockstep.engine.model.spec import ModelSpec
from lockstep.kernels.layout import Heads

_ALIGNMENT = 32  # shares start on a whole panel of packed weights


@dataclass(frozen=True)
class Split:
    """Columns divided among ranks. Shares may be uneven, and some may be empty."""

    shares: tuple[slice, ...]
    mine: slice

    @property
    def width(self) -> int:
        return int(self.mine.stop - self.mine.start)

    @classmethod
    def even(cls, total: int, unit: int, rank: int, size: int) -> "Split":
        units = -(-total // unit)
        edges = [min(total, -(-units * part // size) * unit) for part in range(size + 1)]
        shares = tuple(slice(*pair) for pair in pairwise(edges))
        return cls(shares, shares[rank])


@dataclass(frozen=True)
class Shard:
    heads: Heads
    queries: Split
    key_values: slice  # ranks whose queries share a KV head each keep a copy of it
    hidden: Split
    mlp: Split
    vocabulary: Split
    splits_inputs: bool

    @classmethod
    def of(cls, spec: ModelSpec, rank: int, size: int, exact: bool = True) -> "Shard":
        head_size, group_size = spec.head_size, spec.query_heads // spec.key_value_heads
        queries = Split.even(spec.query_heads * head_size, head_size, rank, size)
        first, end = queries.mine.start // head_size, queries.mine.stop // head_size
        first_kv = first // group_size
        end_kv = -(-end // group_size) if end > first else first_kv
        return cls(
            heads=Heads(end - first, end_kv - first_kv, head_size, group_size, first % group_size),
            queries=queries,
            key_values=slice(first_kv * head_size, end_kv * head_size),
            hidden=Split.even(spec.hidden_size, _ALIGNMENT, rank, size),
            mlp=Split.even(spec.mlp_size, _ALIGNMENT, rank, size),
            vocabulary=Split.even(spec.vocabulary_size, _ALIGNMENT, rank, size),
            splits_inputs=not exact and size > 1,
        )

    def parameters(self, spec: ModelSpec) -> int:
        """How many its matrices hold."""
        outputs = self.heads.qkv_width + 2 * self.mlp.width
        inputs = spec.query_heads * spec.head_size + spec.mlp_size
        layer = outputs * spec.hidden_size + self.hidden.width * inputs
        tables = (1 if spec.ties_embedding else 2) * self.vocabulary.width * spec.hidden_size
        return spec.layers * layer + tables
