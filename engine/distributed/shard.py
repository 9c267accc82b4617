"""One rank's part of a model.

Every matrix is divided by its outputs, never by its inputs. Each output is then summed whole on
one rank, in the order that a lone rank would use, so the number of ranks changes no bit.

Without exactness, the two matrices that write to the residual stream are divided by their inputs
instead, which halves the number of collectives.
"""

from dataclasses import dataclass
from itertools import pairwise

from lockstep.engine.families.spec import ModelSpec
from lockstep.kernels.layout import BLOCK_TOKENS, SCALE_BYTES, Heads

_ALIGNMENT = 32  # shares start on a whole panel of packed weights


@dataclass(frozen=True)
class Split:
    """Columns divided among ranks. Shares may be uneven, and some may be empty."""

    shares: tuple[slice, ...]
    rank: int

    @classmethod
    def regular(cls, total: int, unit: int, rank: int, size: int) -> "Split":
        """Each rank takes the widest share, until no columns are left."""
        share = -(-total // (unit * size)) * unit
        return cls._at([min(total, part * share) for part in range(size + 1)], rank)

    @classmethod
    def balanced(cls, total: int, unit: int, rank: int, size: int) -> "Split":
        """Shares differ by at most one unit, so query heads tend to stay within their KV group."""
        return cls._at(
            [-(-(total // unit) * part // size) * unit for part in range(size + 1)], rank
        )

    @classmethod
    def _at(cls, edges: list[int], rank: int) -> "Split":
        return cls(tuple(slice(*pair) for pair in pairwise(edges)), rank)

    @property
    def size(self) -> int:
        return len(self.shares)

    @property
    def total(self) -> int:
        return int(self.shares[-1].stop)

    @property
    def widest(self) -> int:
        return int(self.shares[0].stop)

    @property
    def is_regular(self) -> bool:
        """Whether column `c` is in the share of rank `c // widest`, as kernels can work out."""
        return self == Split.regular(self.total, self.widest, self.rank, self.size)

    @property
    def mine(self) -> slice:
        return self.shares[self.rank]

    @property
    def width(self) -> int:
        return int(self.mine.stop - self.mine.start)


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
        queries = Split.balanced(spec.query_heads * head_size, head_size, rank, size)
        first, end = queries.mine.start // head_size, queries.mine.stop // head_size
        first_kv = first // group_size
        end_kv = -(-end // group_size) if end > first else first_kv
        return cls(
            heads=Heads(
                end - first,
                end_kv - first_kv,
                head_size,
                group_size,
                first % group_size,
                spec.window,
            ),
            queries=queries,
            key_values=slice(first_kv * head_size, end_kv * head_size),
            hidden=Split.regular(spec.hidden_size, _ALIGNMENT, rank, size),
            mlp=Split.regular(spec.mlp_size, _ALIGNMENT, rank, size),
            vocabulary=Split.regular(spec.vocabulary_size, _ALIGNMENT, rank, size),
            splits_inputs=not exact and size > 1 and not spec.experts,
        )

    @property
    def is_gathered(self) -> bool:
        """Whether ranks gather each other's columns in every layer."""
        return self.hidden.size > 1 and not self.splits_inputs

    def layer_matrices(self, spec: ModelSpec) -> list[tuple[int, int]]:
        """This rank's outputs, over all layers and experts, and the inputs of each."""
        mlps = spec.layers * max(spec.experts, 1)
        return [
            (spec.layers * self.heads.qkv_width, spec.hidden_size),
            (spec.layers * self.hidden.width, spec.query_heads * spec.head_size),
            (mlps * (1 + bool(spec.layout.gate)) * self.mlp.width, spec.hidden_size),
            (mlps * self.hidden.width, spec.mlp_size),
        ]

    def token_tables(self, spec: ModelSpec) -> list[tuple[int, int]]:
        return [(self.vocabulary.width, spec.hidden_size)] * (1 if spec.ties_embedding else 2)

    def parameters(self, spec: ModelSpec) -> int:
        """How many this rank holds. For a lone rank, that is the model's count."""
        hidden, layout = spec.hidden_size, spec.layout
        matrices = self.layer_matrices(spec) + self.token_tables(spec)
        norm = hidden * (1 + spec.has_layer_norm)
        rest = self.heads.qkv_width * spec.has_qkv_bias + self.hidden.width * spec.has_output_bias
        rest += norm * (1 + bool(layout.mlp_norm)) + 2 * spec.head_size * bool(layout.head_norms)
        rest += spec.experts * hidden
        if spec.filter_widths:
            whole, half = spec.filter_widths
            rest += 4 * whole * half + whole + half + norm
        return sum(rows * inputs for rows, inputs in matrices) + spec.layers * rest + norm

    def cached_values_per_token(self, spec: ModelSpec) -> float:
        keys_and_values = 2 * self.heads.key_values * spec.head_size
        return spec.layers * (keys_and_values + 2 * sum(spec.filter_widths) / BLOCK_TOKENS)

    def cached_bytes_per_token(self, spec: ModelSpec, float_bytes: int, int8: bool) -> float:
        """An int8 cache narrows the keys and values, and not the filter's state."""
        saved_by_head = spec.head_size * (float_bytes - 1) - SCALE_BYTES if int8 else 0
        heads = 2 * spec.layers * self.heads.key_values
        return float_bytes * self.cached_values_per_token(spec) - heads * saved_by_head
