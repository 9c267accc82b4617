"""The shapes that the kernels share with code that must not import PyTorch."""

from dataclasses import dataclass
from typing import Literal

BLOCK_TOKENS = 16

Activation = Literal["none", "silu", "gelu", "gelu_tanh"]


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
