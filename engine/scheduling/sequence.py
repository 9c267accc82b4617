"""A request's progress through the scheduler, and the queue in which it waits."""

import heapq
import time
from array import array
from collections import Counter
from collections.abc import Iterator
from itertools import count
from typing import NamedTuple

from lockstep.engine.kv_cache.block_pool import Name, PrefixDigests
from lockstep.engine.kv_cache.manager import Allocation
from lockstep.engine.limits import ModelLimits
from lockstep.engine.multimodal.layout import ImageLayout
from lockstep.engine.request import FinishReason, Request
from lockstep.kernels.layout import BLOCK_TOKENS

NO_SLOT = -1
_arrivals = count()


def are_siblings(one: Request, other: Request) -> bool:
    """Whether they are choices of one prompt, which share its tokens and its settings."""
    shares_objects = one.prompt is other.prompt and one.params is other.params
    return shares_objects and one.prefix_salt == other.prefix_salt


class _Prompt(NamedTuple):
    """What the choices of a prompt share. Its tokens never change."""

    tokens: "array[int]"
    digests: PrefixDigests
    images: ImageLayout | None

    @classmethod
    def of(cls, request: Request) -> "_Prompt":
        tokens = array("i", request.prompt)
        images = ImageLayout(request.images) if request.images else None
        return cls(tokens, PrefixDigests(request.prefix_salt, tokens, request.images), images)


class Sequence:
    """A request in the scheduler. Its counts include steps that are planned and not finished."""

    is_forked = False  # whether others go on from its blocks, even if prefixes are not cached

    def __init__(
        self, request: Request, limits: ModelLimits, sibling: "Sequence | None" = None
    ) -> None:
        """A `sibling` has the same prompt, which then is neither converted nor hashed again."""
        self.request = request
        self.final_length = limits.final_length(request)
        self.stop_tokens = limits.stop_tokens(request.params)
        self._prompt: _Prompt = sibling._prompt if sibling else _Prompt.of(request)
        self.tokens, self.digests, self.images = self._prompt
        self._unbroken = limits.unbroken
        if request.generated or request.claimed:
            self.stop_sharing()
            self.tokens.extend(request.generated or request.claimed)
        self.pending_tokens = 0  # being sampled: the device knows them before the scheduler does
        self.computed_tokens = 0
        self.drafted_tokens = 0  # computed by the draft model, if there is one
        self.cached_tokens: int | None = None  # found in the cache when first admitted
        self.arrival = time.monotonic()
        self.arrival_index = next(_arrivals)  # orders arrivals, as a clock that can tie would not
        self.queued_s = 0.0  # until first admitted
        self.last_turn = 0  # among those whose grammars are too slow for all to run at once
        self.last_step = 0  # in which it had a chunk
        self.slot = NO_SLOT
        self.blocks = Allocation()
        self.adapter: tuple[int, str] | None = None  # while it runs
        # The logits at each of these positions give the log-probability of the next prompt token.
        wants_scores = request.params.prompt_logprobs is not None and not request.generated
        self.unscored = range(len(request.prompt) - 1 if wants_scores else 0)
        if request.claimed:
            self.final_length = len(self.tokens)
            self.unscored = range(len(request.prompt) - 1, len(self.tokens) - 1)

    def stop_sharing(self) -> None:
        """Copy the prompt, so that a reply can follow it. One that only waits needs no copy."""
        if self.tokens is self._prompt.tokens:
            self.tokens = self.tokens[:]
            self.digests = PrefixDigests(self.request.prefix_salt, self.tokens, self.request.images)
            self.digests.adopt(self._prompt.digests, len(self.tokens) // BLOCK_TOKENS)

    @property
    def is_new(self) -> bool:
        """Whether it was neither preempted here nor resumed from elsewhere."""
        return self.cached_tokens is None and not self.request.generated

    @property
    def place(self) -> tuple[int, bool, int]:
        """Its place in the queue, where the lowest goes first."""
        return int(self.request.params.priority), self.is_new, self.arrival_index

    @property
    def urgency(self) -> tuple[int, int]:
        """Its place among those that run, where the highest is the first to be preempted."""
        return int(self.request.params.priority), self.arrival_index

    @property
    def length(self) -> int:
        return len(self.tokens) + self.pending_tokens

    @property
    def uncomputed_tokens(self) -> int:
        """Tokens that are not in the cache yet, but for the final one, which is never fed back."""
        return min(self.length, self.final_length - 1) - self.computed_tokens

    def chunk_tokens(self, budget: int) -> int:
        """Its next chunk's length, which goes past `budget` to finish what cannot be broken."""
        if self._unbroken == "prompts" or self.uncomputed_tokens <= budget:
            return self.uncomputed_tokens
        stop = self.computed_tokens + budget
        cut = self.images.runs_in(stop - 1, stop) if self.images and self._unbroken else ()
        return (cut[0].stop if cut else stop) - self.computed_tokens

    @property
    def known_computed_tokens(self) -> int:
        """Those of the computed tokens that have come back, and so can be hashed."""
        return min(self.computed_tokens, len(self.tokens))

    @property
    def reusable_blocks(self) -> int:
        """How many blocks may come from the cache: those whose logits nobody needs."""
        first_needed = self.unscored.start if self.unscored else len(self.tokens) - 1
        return first_needed // BLOCK_TOKENS

    def names_of_blocks(self) -> Iterator[Name]:
        """What to look for in the cache. A block past the reusable ones is copied, not shared."""
        return map(self.digests.of, range(self.reusable_blocks))

    @property
    def finish_reason(self) -> FinishReason | None:
        if len(self.tokens) > len(self.request.prompt) and self.tokens[-1] in self.stop_tokens:
            return "stop"
        return "length" if len(self.tokens) >= self.final_length else None


class Beam(Sequence):
    """One hypothesis of a search, for one token. It takes up the cache where its parent left it."""

    is_forked = True

    def __init__(self, request: Request, limits: ModelLimits, parent: "Beam | None") -> None:
        super().__init__(request, limits, parent)
        self.final_length = len(self.tokens) + 1
        self._parent_id = parent.request.id if parent else None
        if parent:
            self.arrival_index = parent.arrival_index
            self.digests.adopt(parent.digests, self.reusable_blocks)

    def names_of_blocks(self) -> Iterator[Name]:
        yield from super().names_of_blocks()
        if self._parent_id:
            yield self._parent_id


class WaitingQueue:
    """Sequences that wait for a slot. Iterates over their ids.

    They go by priority; then those that have begun; then those whose API key has the fewest
    running; then by arrival.
    """

    def __init__(self, running_by_key: Counter[str]) -> None:
        self._running_by_key = running_by_key
        self._sequences: dict[str, Sequence] = {}
        # By key name. Entries of sequences that have left are dropped as they are met.
        self._heaps: dict[str, list[tuple[tuple[int, bool, int], str]]] = {}
        self._dead_entries = 0  # at most

    def __len__(self) -> int:
        return len(self._sequences)

    def __iter__(self) -> Iterator[str]:
        return iter(self._sequences)

    def get(self, request_id: str) -> Sequence | None:
        return self._sequences.get(request_id)

    @property
    def first(self) -> Sequence:
        return min(filter(None, map(self._first_of, list(self._heaps))), key=self._place_among_keys)

    def add(self, sequence: Sequence) -> None:
        heap = self._heaps.setdefault(sequence.request.key_name, [])
        heapq.heappush(heap, (sequence.place, sequence.request.id))
        self._sequences[sequence.request.id] = sequence

    def discard(self, request_id: str) -> None:
        self._dead_entries += self._sequences.pop(request_id, None) is not None
        if self._dead_entries > len(self._sequences):
            self._heaps, self._dead_entries = {}, 0
            for sequence in list(self._sequences.values()):
                self.add(sequence)

    def _first_of(self, key_name: str) -> Sequence | None:
        heap = self._heaps[key_name]
        while heap:
            place, request_id = heap[0]
            if (sequence := self.get(request_id)) and sequence.place == place:
                return sequence
            heapq.heappop(heap)
        del self._heaps[key_name]
        return None

    def _place_among_keys(self, sequence: Sequence) -> tuple[int, bool, int, int]:
        priority, is_new, arrival_index = sequence.place
        return priority, is_new, self._running_by_key[sequence.request.key_name], arrival_index
