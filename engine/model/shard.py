"""One rank's part of a model.

Every matrix is divided by its outputs, never by its inputs. Each output is then summed whole on
one rank, in the order that a lone rank would use, so the number of ranks changes no bit.

Without exactness, the two matrices that write to the residual stream are divided by their inputs
instead, which halves the number of collectives.
"""

from dataclasses import dataclass
from itertools import pairwise

from lockstep.engine.model.spec import ModelSpec
from lockstep.kernels.layout import BLOCK_TOKENS, Heads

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
            hidden=Split.even(spec.hidden_size, _ALIGNMENT, rank, size),
            mlp=Split.even(spec.mlp_size, _ALIGNMENT, rank, size),
            vocabulary=Split.even(spec.vocabulary_size, _ALIGNMENT, rank, size),
            splits_inputs=not exact and size > 1 and not spec.experts,
        )

    def parameters(self, spec: ModelSpec) -> int:
        """How many this rank holds. For a lone rank, that is the model's count."""
        hidden, layout = spec.hidden_size, spec.layout
        norm = hidden * (1 + spec.has_layer_norm)
        attention = self.heads.qkv_width * (hidden + spec.has_qkv_bias)
        attention += self.hidden.width * (spec.query_heads * spec.head_size + spec.has_output_bias)
        attention += norm + 2 * spec.head_size * bool(layout.head_norms)
        if spec.filter_widths:
            whole, half = spec.filter_widths
            attention += 4 * whole * half + whole + half + norm
        expert = (
            1 + bool(layout.gate)
        ) * self.mlp.width * hidden + self.hidden.width * spec.mlp_size
        mlp = max(spec.experts, 1) * expert + spec.experts * hidden + norm * bool(layout.mlp_norm)
        tables = (1 if spec.ties_embedding else 2) * self.vocabulary.width * hidden
        return spec.layers * (attention + mlp) + tables + norm

    def cached_values_per_token(self, spec: ModelSpec) -> float:
        keys_and_values = 2 * self.heads.key_values * spec.head_size
        return spec.layers * (keys_and_values + 2 * sum(spec.filter_widths) / BLOCK_TOKENS)
