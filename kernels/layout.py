"""The shapes that the kernels share with code that must not import PyTorch."""

from dataclasses import dataclass
from typing import Literal

BLOCK_TOKENS = 16
SCALE_BYTES = 4  # of a group of quantised weights, or of a head in an int8 cache

Activation = Literal["none", "silu", "gelu", "gelu_tanh"]

Encoding = Literal["int4", "int8", "fp8"]
GROUP_SIZES = (32, 64, 128)


@dataclass(frozen=True)
class Scheme:
    """How a matrix is quantised: each `group_size` inputs of an output share a scale."""

    encoding: Encoding
    group_size: int

    @property
    def bits(self) -> int:
        return 4 if self.encoding == "int4" else 8

    def row_bytes(self, inputs: int) -> int:
        return -(-inputs // self.group_size) * (self.group_size * self.bits // 8 + SCALE_BYTES)


def blocks_for(tokens: int) -> int:
    return -(-tokens // BLOCK_TOKENS)


@dataclass(frozen=True)
class Heads:
    """The attention heads on one rank, which may start or end partway through a group.

    Query head `h` reads KV head `(h + group_offset) // group_size`.
    """

    queries: int
    key_values: int
    size: int
    group_size: int
    group_offset: int = 0
    window: int | None = None  # a query sees this many keys, its own included

    @property
    def qkv_width(self) -> int:
        return (self.queries + 2 * self.key_values) * self.size
