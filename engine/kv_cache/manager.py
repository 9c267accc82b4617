"""The scheduler's one way to the KV cache: prefix lookup, allocation and release."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from itertools import takewhile
from typing import NamedTuple

from lockstep.engine.kv_cache.block_pool import BlockMove, BlockPool, Name, PrefixDigests
from lockstep.engine.kv_cache.block_table import BlockTable, TableUpdate
from lockstep.engine.kv_cache.host_tier import HostTier
from lockstep.engine.kv_cache.layout import CacheLayout
from lockstep.engine.kv_cache.recurrent_state import RecurrentState, Snapshots, StateUpdate
from lockstep.engine.kv_cache.spec import FULL, STATE, Pool
from lockstep.kernels.layout import BLOCK_TOKENS, blocks_for

# The next turn of a chat may lack the last few tokens of this one's prompt, such as `<think>`.
_REWRITTEN_TOKENS = 8


class PrefixHit(NamedTuple):
    names: list[Name]  # of the blocks after which every pool can go on
    tokens: int
    matched_blocks: int  # in the full pool, which may be more


@dataclass
class Allocation:
    """What one sequence holds in every pool."""

    tables: list[BlockTable] = field(default_factory=list)  # the full pool's, then the windows'
    state: RecurrentState | None = None
    # Where another sequence is likely to go on from, and so where windows and states are kept.
    resume_points: set[int] = field(default_factory=set)
    is_new: bool = True  # until its first chunk


class KVCacheManager:
    """Hands out the blocks of all pools. A block's number names one block in each of its layers."""

    def __init__(self, layout: CacheLayout, blocks: int, host_blocks: int = 0) -> None:
        self._moves: list[BlockMove] = []
        on_host = layout.sizes(host_blocks)
        self.pools = {
            pool: BlockPool(size, on_host[pool], pool, self._moves)
            for pool, size in layout.sizes(blocks).items()
        }
        self._layout = layout
        self._snapshots = Snapshots()
        self._blank = self._allocation()

    @property
    def capacity_tokens(self) -> int:
        """In the first pool that holds layers."""
        return self.pools[self._layout.pools[0]].size * BLOCK_TOKENS

    @property
    def held_tokens(self) -> int:
        """`capacity_tokens` times the share held of the fullest pool, since that one binds."""
        pools = map(self.pools.__getitem__, self._layout.pools)
        return max(-(-self.capacity_tokens * (it.size - it.available) // it.size) for it in pools)

    @property
    def host_tier(self) -> HostTier:
        """Of the first pool that holds layers."""
        return self.pools[self._layout.pools[0]].host

    def take_moves(self) -> list[BlockMove]:
        """The copies that the ranks must make, in order, before they next touch the cache."""
        moves, self._moves[:] = self._moves[:], []
        return moves

    def watch(self, on_change: Callable[[bytes, bool], None]) -> None:
        """Report each prefix digest that enters or leaves the full pool, with its host tier."""
        self.pools[FULL].on_change = on_change

    def begin_step(self) -> None:
        self._snapshots.unwritten.clear()

    def has(self, digest: bytes) -> bool:
        return digest in self.pools[FULL]

    def would_fit_without(self, tokens: int, others: list[Allocation]) -> bool:
        """Whether a new sequence that shares nothing lacks blocks, but only those of `others`."""
        lacking = []
        for place, table in enumerate(self._blank.tables):
            needed = blocks_for(self._room_for(table, 0, tokens, table.window or 0))
            held = sum(len(each.tables[place].blocks) for each in others)
            lacking.append((needed - table.pool.available, held))
        return any(n > 0 for n, _ in lacking) and all(n <= held for n, held in lacking)

    def find_prefix(self, names: Iterable[Name], length: int) -> PrefixHit:
        """The longest leading run of `names` that a sequence of `length` can go on from."""
        found = list(takewhile(self.pools[FULL].__contains__, names))
        matched, before = len(found), None
        while before != len(found):
            before = len(found)
            for part in filter(None, [*self._blank.tables[1:], self._blank.state]):
                del found[part.longest_hit(found, length - 1) :]
        return PrefixHit(found, min(len(found) * BLOCK_TOKENS, length - 1), matched)

    def names_to_go_on(self, hit: PrefixHit, known_blocks: int) -> dict[Pool, list[Name]]:
        """What a cache that could go on from `known_blocks` lacks, to go on from `hit`."""
        firsts = [table.first_visible(hit.tokens) for table in self._blank.tables]
        firsts += [len(hit.names) - 1] * (STATE in self.pools)
        return {
            pool: hit.names[max(first, known_blocks) :]
            for pool, first in zip(self.pools, firsts, strict=True)
        }

    def allocate(self, length: int, hit: PrefixHit, sharable: int) -> Allocation | None:
        """Room for a sequence, or None. Of the hit, a block past the `sharable` ones is copied."""
        new, shared, computed = self._allocation(), hit.names[:sharable], hit.tokens
        fork = min(hit.matched_blocks, sharable) * BLOCK_TOKENS  # where it leaves a known prefix
        rooms = [(table, self._room_for(table, computed, length)) for table in new.tables]
        if not all(table.can_begin(shared, computed, tokens) for table, tokens in rooms):
            return None
        if new.state:
            if not new.state.can_begin(hit.names[-1:]):
                return None
            new.state.begin(hit.names, computed, fork)
        for table, tokens in rooms:
            table.begin(shared, next(iter(hit.names[sharable:]), None), computed, tokens)
        prompt_end = max(0, length - 1 - _REWRITTEN_TOKENS) // BLOCK_TOKENS * BLOCK_TOKENS
        new.resume_points = {prompt_end, fork}
        return new

    def extend(self, held: Allocation, computed: int, length: int) -> bool:
        """Slide the windows up to `computed`, and make room to go on, if there is that much."""
        for table in held.tables[1:]:
            table.slide(computed, held.resume_points)
        for table in held.tables:
            if not table.can_extend(tokens := self._room_for(table, computed, length)):
                return False
            table.extend(tokens)
        return True

    def advance(
        self, held: Allocation, start: int, stop: int, digests: PrefixDigests | None
    ) -> tuple[tuple[TableUpdate, ...], StateUpdate | None]:
        """What the ranks must know to compute a chunk. With no `digests`, nothing is kept of it."""
        held.is_new = False
        state = held.state.advance(start, stop, digests, held.resume_points) if held.state else None
        return tuple(table.take_update() for table in held.tables), state

    def room_for_draft(self, held: Allocation, computed: int) -> int:
        """How many draft tokens after `computed` there are blocks to spare for."""
        room = min((it.end + it.pool.available) * BLOCK_TOKENS for it in held.tables) - computed
        return min(room, held.state.pool.available) if held.state else room

    def extend_for_draft(
        self, held: Allocation, computed: int, tokens: int
    ) -> tuple[list[TableUpdate], dict[int, int]]:
        """What the ranks must also know, to go on through draft tokens up to `tokens`."""
        for table in held.tables:
            table.extend(tokens)
        states = held.state.extend(computed, tokens) if held.state else {}
        return [table.take_update() for table in held.tables], states

    def publish(self, held: Allocation, digests: PrefixDigests, tokens: int) -> None:
        for table in held.tables:
            table.publish(digests, tokens)

    def keep_last_block(self, held: Allocation, label: str) -> None:
        """Let a part-filled block be found by `label`, until it is discarded or evicted."""
        for part in filter(None, [*held.tables, held.state]):
            part.set_aside(label)

    def discard(self, label: str) -> None:
        for pool in self.pools.values():
            pool.discard(label)

    def reset(self) -> None:
        """Empty the prefix cache. Sequences keep the blocks that they hold."""
        for pool in self.pools.values():
            pool.reset()

    def free(self, held: Allocation, digests: PrefixDigests | None, known_tokens: int) -> None:
        for table in held.tables:
            table.free()
        if held.state:
            held.state.free(known_tokens, digests, held.resume_points)

    def _allocation(self) -> Allocation:
        tables = [
            BlockTable(pool, name if isinstance(name, int) else None)
            for name, pool in self.pools.items()
            if name != STATE
        ]
        states = self.pools.get(STATE)
        return Allocation(tables, RecurrentState(states, self._snapshots) if states else None)

    def _room_for(self, table: BlockTable, computed: int, length: int, behind: int = 0) -> int:
        """The tokens to hold blocks up to: all, or under a window, those of the longest step."""
        return min(length, behind + computed + self._layout.step_tokens) if table.window else length
