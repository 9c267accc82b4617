"""Which pools a model's cache has, and how many blocks go to each."""

from dataclasses import dataclass

from lockstep.engine.config import EngineConfig
from lockstep.engine.kv_cache.spec import FULL, STATE, CacheGroups, Pool
from lockstep.kernels.layout import BLOCK_TOKENS, blocks_for

_LEAST_WINDOW_SHARE = 1 / 4  # of the full pool. Below it, short sequences would find no room
_TOKENS_FOR_EACH_STATE = 2048
_LEAST_STATES = 8

PoolSizes = dict[Pool, int]


@dataclass(frozen=True)
class CacheLayout:
    """All ranks find the same one, whatever their share of the heads.

    There is always a full pool, since its blocks name the prefixes. It may hold no layer.
    """

    pools: tuple[Pool, ...] = (FULL,)  # those that hold layers: full, the windows, then state
    context: int = 1
    sequences: int = 1
    step_tokens: int = 1
    draft_tokens: int = 0

    @classmethod
    def of(cls, groups: CacheGroups, config: EngineConfig, context: int) -> "CacheLayout":
        """A window that the context never passes needs no pool of its own."""
        asked = {group.pool for group in groups}
        windows = [pool for pool in asked if isinstance(pool, int) and pool < context]
        windows.sort(reverse=True)
        has_full = asked - {STATE, *windows} or not windows or config.has_drafter
        pools: list[Pool] = [FULL, *windows] if has_full else [*windows]
        pools += asked & {STATE}
        draft_tokens = config.num_speculative_tokens * config.speculates
        return cls(tuple(pools), context, config.max_num_seqs, config.step_tokens, draft_tokens)

    def sizes(self, blocks: int) -> PoolSizes:
        """Each pool's blocks, if the first has `blocks`. The full pool comes first."""
        sizes: PoolSizes = {FULL: blocks, self.pools[0]: blocks}
        for pool in self.pools[1:]:
            is_window = isinstance(pool, int)
            sizes[pool] = (
                self._window_blocks(int(pool), blocks) if is_window else self._states(blocks)
            )
        window = self.pools[0]
        if isinstance(window, int) and blocks >= self._blocks_to_run(window):
            sizes[FULL] = blocks * -(-self.context // window)  # they take no memory
        return sizes

    def longest_sequence(self, blocks: int) -> int:
        """In tokens. If all layers slide, it may be more than the cache holds."""
        return min(self.context, self.sizes(blocks)[FULL] * BLOCK_TOKENS)

    def describe(self, blocks: int) -> str:
        sizes = self.sizes(blocks)
        return " and ".join(
            f"{sizes[pool]:,} recurrent states"
            if pool == STATE
            else f"{sizes[pool] * BLOCK_TOKENS:,} tokens"
            + f" for windows of {pool}" * (pool != FULL)
            for pool in self.pools
        )

    @property
    def most_useful_blocks(self) -> int:
        if isinstance(window := self.pools[0], int):
            return min(self._most_window_blocks(window), self.sequences * blocks_for(self.context))
        return self.sequences * blocks_for(self.context)

    def _blocks_to_run(self, window: int) -> int:
        """What one sequence may hold during a step."""
        return blocks_for(window + self.step_tokens) + 1

    def _most_window_blocks(self, window: int) -> int:
        """A window for every running sequence, and as many again for the prefix cache."""
        return 2 * self.sequences * (blocks_for(window) + 1) + blocks_for(self.step_tokens)

    def _window_blocks(self, window: int, blocks: int) -> int:
        """Enough for sequences of a quarter of the context to fill both pools."""
        share = max(_LEAST_WINDOW_SHARE, 4 * window / self.context)
        wanted = min(int(share * blocks), self._most_window_blocks(window))
        return min(blocks, max(wanted, self._blocks_to_run(window)))

    def _states(self, blocks: int) -> int:
        wanted = blocks * BLOCK_TOKENS // min(_TOKENS_FOR_EACH_STATE, -(-self.context // 2))
        return max(_LEAST_STATES, wanted) + self.draft_tokens if blocks else 0
