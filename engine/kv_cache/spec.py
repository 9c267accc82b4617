"""The kinds of thing that a layer keeps in the cache, and the pools that their blocks come from."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Final, Literal

from lockstep.kernels.layout import BLOCK_TOKENS, SCALE_BYTES, Heads

Pool = Literal["full", "state"] | int
"""Blocks for every token, recurrent states, or blocks for a sliding window of this length."""

FULL: Final = "full"
STATE: Final = "state"


@dataclass(frozen=True)
class CacheSpec(ABC):
    can_roll_back = True  # whether a rejected draft token can be forgotten

    @property
    def pool(self) -> Pool:
        return FULL

    @abstractmethod
    def size_bytes(self, tokens: int, float_bytes: int, is_8_bit: bool) -> float:
        """What one layer must hold for a sequence of `tokens`."""


@dataclass(frozen=True)
class AttentionCacheSpec(CacheSpec):
    """A key and a value for each token and KV head."""

    heads: Heads

    @property
    def pool(self) -> Pool:
        return self.heads.window or FULL

    def size_bytes(self, tokens: int, float_bytes: int, is_8_bit: bool) -> float:
        vectors = 2 * self.heads.key_values * min(tokens, self.heads.window or tokens)
        return vectors * _vector_bytes(self.heads.size, float_bytes, is_8_bit)


@dataclass(frozen=True)
class LatentCacheSpec(CacheSpec):
    """One vector for each token, which all heads read."""

    width: int

    def size_bytes(self, tokens: int, float_bytes: int, is_8_bit: bool) -> float:
        return tokens * _vector_bytes(self.width, float_bytes, is_8_bit)


@dataclass(frozen=True)
class BlockStateCacheSpec(CacheSpec):
    """A small state in each block, as of its latest token. It is never quantised."""

    width: int

    can_roll_back = False

    def size_bytes(self, tokens: int, float_bytes: int, is_8_bit: bool) -> float:
        return tokens * self.width * float_bytes / BLOCK_TOKENS


@dataclass(frozen=True)
class RecurrentStateSpec(CacheSpec):
    """A float32 state for the whole sequence, of which the prefix cache keeps a few snapshots."""

    width: int

    @property
    def pool(self) -> Pool:
        return STATE

    def size_bytes(self, tokens: int, float_bytes: int, is_8_bit: bool) -> float:
        return 4 * self.width


CacheGroups = Mapping[CacheSpec, int]
"""The layers that cache alike form a group. This counts each group's layers."""


def _vector_bytes(size: int, float_bytes: int, is_8_bit: bool) -> int:
    return size + SCALE_BYTES if is_8_bit else size * float_bytes
