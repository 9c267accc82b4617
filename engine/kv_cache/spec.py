"""The kinds of thing that a layer keeps in each block of the cache."""

from collections.abc import Mapping
from dataclasses import dataclass

from lockstep.kernels.layout import BLOCK_TOKENS, SCALE_BYTES, Heads


@dataclass(frozen=True)
class AttentionCacheSpec:
    """A key and a value for each token and KV head."""

    heads: Heads

    can_roll_back = True  # a rejected draft token's entry is simply written again

    def bytes_per_token(self, float_bytes: int, is_int8: bool) -> float:
        head_bytes = self.heads.size + SCALE_BYTES if is_int8 else self.heads.size * float_bytes
        return 2 * self.heads.key_values * head_bytes


@dataclass(frozen=True)
class StateCacheSpec:
    """Recurrent state, as of a block's latest token. It is never quantised."""

    width: int

    can_roll_back = False

    def bytes_per_token(self, float_bytes: int, is_int8: bool) -> float:
        return self.width * float_bytes / BLOCK_TOKENS


CacheSpec = AttentionCacheSpec | StateCacheSpec

CacheGroups = Mapping[CacheSpec, int]
"""The layers that cache alike form a group. This counts each group's layers."""
