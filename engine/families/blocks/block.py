"""What every kind of block has: its place on the residual stream, its sizes and its caches."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import NamedTuple

from lockstep.engine.distributed.shard import Shard
from lockstep.engine.families.stored import Stored
from lockstep.engine.kv_cache.spec import CacheSpec


@dataclass(frozen=True)
class NormSpec:
    """RMSNorm, or with a bias, LayerNorm. Its gain is `(stored + gain_offset) * gain_scale`."""

    stored: Stored | None  # None for gains of 1
    epsilon: float
    has_bias: bool = False
    gain_offset: float = 0.0
    gain_scale: float = 1.0

    def parameters(self, width: int) -> int:
        return width * (bool(self.stored) + self.has_bias)


class MatrixShape(NamedTuple):
    """A rank's part of a weight matrix, or of a stack of experts, of which a token uses some."""

    name: str
    outputs: int
    inputs: int
    copies: int = 1
    used: int = 1
    is_qkv: bool = False

    @property
    def size(self) -> int:
        return self.copies * self.outputs * self.inputs


@dataclass(frozen=True, kw_only=True)
class BlockSpec(ABC):
    """A block reads the normalised residual stream, and adds its result to that stream."""

    norm: NormSpec | None  # None reads the stream itself or, if parallel, what the last block read
    is_parallel: bool = False  # with the block before it, whose result it then does not see
    post_norm: NormSpec | None = None  # of its result
    sum_norm: NormSpec | None = None  # of its post-normed result plus that of the parallel block

    @property
    def can_split_inputs(self) -> bool:
        """Whether --no-exact may divide its last matrix by inputs."""
        return self.post_norm is None

    @abstractmethod
    def matrices(self, hidden_size: int, shard: Shard) -> list[MatrixShape]:
        """Its weight matrices that may be quantised."""

    def other_parameters(self, hidden_size: int, shard: Shard) -> int:
        norms = self.norm, self.post_norm, self.sum_norm
        return sum(norm.parameters(hidden_size) for norm in norms if norm)

    def caches(self, shard: Shard) -> list[CacheSpec]:
        return []
