"""Continuous batching by one rule: compute what each sequence owes, within a budget of tokens.

Prefill, decode and recovery from preemption differ only in how much is owed. A step may be planned
while the one before it runs. Steps run in order and always to their end, so a block or a slot
can be handed on, or a block shared, as soon as the step that settles it is planned.
"""

import time
from dataclasses import dataclass
from operator import attrgetter

from lockstep.engine.config import EngineConfig
from lockstep.engine.kv_cache.block_pool import BlockPool
from lockstep.engine.limits import ModelLimits
from lockstep.engine.request import Output, Request
from lockstep.engine.scheduling.mask_budget import MaskBudget
from lockstep.engine.scheduling.sequence import NO_SLOT, Sequence, are_siblings
from lockstep.engine.scheduling.step import Chunk, Span, Step, tokens_in
from lockstep.engine.scheduling.waiting import WaitingQueue
from lockstep.kernels.layout import BLOCK_TOKENS, blocks_for

# A cached token costs nothing of a step's budget, but seating it takes this thread's time.
_MOST_TOKENS_ADMITTED_IN_A_STEP = 2**19

_BY_URGENCY = attrgetter("urgency")


@dataclass(frozen=True)
class Load:
    running: int
    waiting: int
    kv_cache_tokens: int
    kv_cache_tokens_held: int
    preemptions: int
    generated_tokens: int
    guessed_tokens: int = 0
    accepted_tokens: int = 0  # of those guessed

    @property
    def kv_cache_usage(self) -> float:
        return self.kv_cache_tokens_held / self.kv_cache_tokens


class Scheduler:
    def __init__(self, config: EngineConfig, limits: ModelLimits, cache_blocks: int) -> None:
        self.pool = BlockPool(cache_blocks)
        self.running: dict[str, Sequence] = {}
        self.waiting = WaitingQueue()
        self.mask_budget = MaskBudget()
        self.config = config
        self.limits = limits
        self._free_slots = list(reversed(range(config.max_num_seqs)))
        self._short_tokens = max(1, config.step_tokens // 4)  # the most that a short job owes
        self._waiting_short = WaitingQueue()  # those of `waiting` that looked short on joining it
        self._last_added: Sequence | None = None  # the next may be another choice of its prompt
        self._admitted_tokens = self._admitted_grammars = 0  # in the step being planned
        self._preemptions = 0
        self._generated_tokens = 0

    @property
    def load(self) -> Load:
        return Load(
            running=len(self.running),
            waiting=len(self.waiting),
            kv_cache_tokens=self.pool.size * BLOCK_TOKENS,
            kv_cache_tokens_held=(self.pool.size - self.pool.available) * BLOCK_TOKENS,
            preemptions=self._preemptions,
            generated_tokens=self._generated_tokens,
        )

    def add(self, request: Request) -> Output | None:
        """Queue a request, or answer it at once if it needs no computing."""
        last = self._last_added
        sibling = last if last and are_siblings(request, last.request) else None
        self.limits.check(request, sibling_passed=sibling is not None)
        sequence = self._last_added = Sequence(request, self.limits, sibling)
        if sequence.finish_reason and not sequence.unscored:
            return Output(request.id, finish_reason=sequence.finish_reason)
        self.enqueue(sequence)
        return None

    def enqueue(self, sequence: Sequence) -> None:
        self.waiting.add(sequence)
        if self._looks_short(sequence):
            self._waiting_short.add(sequence)

    def remove(self, request_id: str) -> None:
        self._dequeue(request_id)
        if sequence := self.running.pop(request_id, None):
            self._release(sequence)

    def plan(self) -> Step:
        """Short jobs go first, so a long prompt stalls neither a stream nor a short question."""
        budget, preemptions = self.config.step_tokens, self._preemptions
        self._admitted_tokens = self._admitted_grammars = 0
        # In this order, no sequence is preempted after it has been given a chunk of the step.
        running = sorted(self.running.values(), key=_BY_URGENCY)
        short_ones = [each for each in running if 0 < each.uncomputed_tokens <= self._short_tokens]
        long_ones = [each for each in running if each.uncomputed_tokens > self._short_tokens]

        step = self._continue(self.mask_budget.take_turn(short_ones), budget)
        # After a preemption there is no room, and the victim's last token may still be pending.
        may_admit = self._preemptions == preemptions
        if may_admit and long_ones:
            step += self._admit((budget - tokens_in(step)) // 2, only_short=True)
        step += self._continue(long_ones, budget - tokens_in(step))
        if may_admit:
            step += self._admit(budget - tokens_in(step), only_short=False)
        return step

    def settle(self, chunk: Chunk, output: Output) -> bool:
        """Take in a chunk's output and complete it. False if its request has ended meanwhile."""
        request_id = chunk.request.id
        sequence = self.running.get(request_id) or self.waiting.get(request_id)
        if sequence is None or sequence.request is not chunk.request:
            return False
        output.cached_tokens, output.queued_s = sequence.cached_tokens or 0, sequence.queued_s
        if output.error is None:
            sequence.pending_tokens -= chunk.samples
            sequence.tokens.extend(token.id for token in output.tokens)
            self._generated_tokens += len(output.tokens)
            if chunk.samples or chunk.span.stop == sequence.final_length - 1:
                output.finish_reason = sequence.finish_reason
        if output.is_last:
            self.remove(request_id)
        return True

    def _continue(self, sequences: list[Sequence], budget: int) -> Step:
        chunks = []
        for sequence in sequences:
            if budget == 0 or sequence.slot == NO_SLOT:  # preempted, as is every less urgent one
                break
            count, known_blocks = min(sequence.uncomputed_tokens, budget), len(sequence.blocks)
            if self._grow(sequence, sequence.computed_tokens + count):
                chunks.append(self._advance(sequence, count, known_blocks))
                budget -= count
        return chunks

    def _admit(self, budget: int, only_short: bool) -> Step:
        """Seat the head of the queue or, while that must wait, the short jobs behind it."""
        chunks, stuck = [], None
        while self.waiting and budget > 0 and self._may_admit:
            sequence = self.waiting.first
            if sequence is stuck or not self._slot(sequence, only_short):
                stuck = sequence
                if not (passer := self._slot_ahead_of(stuck)):
                    break
                sequence = passer
            count = min(sequence.uncomputed_tokens, budget)
            chunks.append(self._advance(sequence, count, known_blocks=0))
            budget -= count
        return chunks

    @property
    def _may_admit(self) -> bool:
        return bool(self._free_slots) and self._admitted_tokens < _MOST_TOKENS_ADMITTED_IN_A_STEP

    def _slot_ahead_of(self, head: Sequence) -> Sequence | None:
        """Seat the first short job, if only its later arrival puts it behind `head`."""
        if not self._waiting_short or self._is_crowded_out(head):
            return None
        short = self._waiting_short.first
        if short is head or short.place[:-1] != head.place[:-1]:
            return None
        return short if self._slot(short, only_short=True) else None

    def _is_crowded_out(self, head: Sequence) -> bool:
        """Whether it would fit but for later arrivals. No more pass it then, so none starves."""
        missing = blocks_for(head.length) - self.pool.available
        later = (each for each in self.running.values() if each.arrival_index > head.arrival_index)
        return 0 < missing <= sum(len(each.blocks) for each in later)

    def _looks_short(self, sequence: Sequence) -> bool:
        """One look in the cache tells, since a prefix's later blocks are evicted first."""
        to_find = blocks_for(sequence.length - self._short_tokens)
        if to_find <= 0:
            return True
        may_be_cached = self.config.enable_prefix_caching and to_find <= sequence.reusable_blocks
        return may_be_cached and bool(self.pool.find([sequence.digests.of(to_find - 1)]))

    def _dequeue(self, request_id: str) -> None:
        self.waiting.discard(request_id)
        self._waiting_short.discard(request_id)

    def _slot(self, sequence: Sequence, only_short: bool) -> bool:
        """Reserve room for all its tokens at once: half a prompt would only be preempted."""
        has_grammar = bool(sequence.request.params.grammar)
        if has_grammar and self._admitted_grammars >= self.mask_budget.rows:
            return False
        found = self.pool.find(sequence.names_of_blocks())
        reused = found[: sequence.reusable_blocks]
        computed_tokens = min(len(found) * BLOCK_TOKENS, sequence.length - 1)
        if only_short and sequence.length - computed_tokens > self._short_tokens:
            self._waiting_short.discard(sequence.request.id)  # its prefix may have been evicted
            return False
        blocks = self.pool.take(blocks_for(sequence.length) - len(reused), reused)
        if blocks is None:
            return False
        sequence.stop_sharing()
        sequence.slot = self._free_slots.pop()
        sequence.blocks = blocks
        sequence.published_blocks = len(reused)
        sequence.copied_block = found[-1] if len(found) > len(reused) else None
        sequence.computed_tokens = computed_tokens
        if sequence.cached_tokens is None:
            sequence.cached_tokens = min(sequence.computed_tokens, len(sequence.request.prompt))
            sequence.queued_s = time.monotonic() - sequence.arrival
        self._admitted_tokens += sequence.length
        self._admitted_grammars += has_grammar
        self._dequeue(sequence.request.id)
        self.running[sequence.request.id] = sequence
        return True

    def _grow(self, sequence: Sequence, tokens: int) -> bool:
        """Make room for `tokens`, preempting the least urgent sequences, at worst this one."""
        if (missing := blocks_for(tokens) - len(sequence.blocks)) <= 0:
            return True
        while (blocks := self.pool.take(missing, [])) is None:
            victim = max(reversed(self.running.values()), key=_BY_URGENCY)
            self.remove(victim.request.id)
            self.enqueue(victim)
            self._preemptions += 1
            if victim is sequence:
                return False
        sequence.blocks += blocks
        return True

    def _advance(self, sequence: Sequence, count: int, known_blocks: int) -> Chunk:
        """`known_blocks` are in the slot's block table already: none, if the slot is new."""
        start, stop = sequence.computed_tokens, sequence.computed_tokens + count
        request, unscored = sequence.request, sequence.unscored
        new_blocks = sequence.blocks[known_blocks:]
        chunk = Chunk(
            request,
            Span(sequence.slot, start, stop, known_blocks, new_blocks, sequence.copied_block),
            initial_tokens=None if known_blocks else sequence.tokens[:],
            scored=range(unscored.start, min(stop, unscored.stop)),
            samples=stop == sequence.length,
            generated=sequence.tokens[len(request.prompt) :] if request.params.reads_reply else (),
        )
        sequence.unscored = unscored[len(chunk.scored) :]
        sequence.computed_tokens, sequence.copied_block = stop, None
        sequence.pending_tokens += chunk.samples
        self._publish(sequence)
        return chunk

    def _publish(self, sequence: Sequence) -> None:
        if not (self.config.enable_prefix_caching or sequence.has_heirs):
            return
        full_blocks = min(sequence.computed_tokens, len(sequence.tokens)) // BLOCK_TOKENS
        for index in range(sequence.published_blocks, full_blocks):
            self.pool.publish(sequence.blocks[index], sequence.digests.of(index))
        sequence.published_blocks = full_blocks

    def _release(self, sequence: Sequence) -> None:
        self._publish(sequence)
        self.pool.release(sequence.blocks)
        self._free_slots.append(sequence.slot)
        sequence.slot, sequence.blocks = NO_SLOT, []
        sequence.computed_tokens = sequence.drafted_tokens = 0
