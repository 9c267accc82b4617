"""Continuous batching by one rule: spend a step's budget on each sequence's uncomputed tokens.

Prefill, decode and recovery from preemption differ only in their number. A step may be planned
while the one before it runs. Steps run in order and always to their end, so a block or a slot
can be handed on, or a block shared, as soon as the step that settles it is planned.
That holds in each stage of a pipeline, where there are as many steps in flight as stages.
"""

import time
from collections import Counter
from dataclasses import dataclass, replace
from operator import attrgetter

from lockstep.engine.config import EngineConfig
from lockstep.engine.kv_cache.block_pool import PrefixDigests
from lockstep.engine.kv_cache.block_table import TableUpdate
from lockstep.engine.kv_cache.manager import Allocation, KVCacheManager
from lockstep.engine.limits import ModelLimits
from lockstep.engine.request import Output, Request
from lockstep.engine.scheduling.adapter_pool import AdapterPool
from lockstep.engine.scheduling.mask_budget import MaskBudget
from lockstep.engine.scheduling.sequence import NO_SLOT, Sequence, WaitingQueue, are_siblings
from lockstep.engine.scheduling.step import Chunk, Draft, Span, Step
from lockstep.kernels.layout import BLOCK_TOKENS, blocks_for

# A cached token costs nothing of a step's budget, but admitting it takes this thread's time.
_MOST_TOKENS_ADMITTED_IN_A_STEP = 2**19

_BY_URGENCY = attrgetter("urgency")


@dataclass(frozen=True)
class Load:
    """An engine's gauges and counters. The names are keys of `GET /cluster`."""

    running: int
    waiting: int
    kv_cache_tokens: int
    kv_cache_tokens_held: int
    preemptions: int
    generated_tokens: int
    guessed_tokens: int = 0  # draft tokens
    accepted_tokens: int = 0  # of those
    host_cache_tokens: int = 0
    host_cache_tokens_held: int = 0
    restored_tokens: int = 0  # from the host
    transferred_tokens: int = 0  # from prefill replicas
    failed_transfers: int = 0

    @property
    def kv_cache_usage(self) -> float:
        return self.kv_cache_tokens_held / self.kv_cache_tokens


class Scheduler:
    """Plans each step, and takes in its results. It alone changes sequences and their blocks."""

    def __init__(self, config: EngineConfig, limits: ModelLimits, cache: KVCacheManager) -> None:
        self.cache = cache
        self.running: dict[str, Sequence] = {}
        self._running_by_key = Counter[str]()
        self.waiting = WaitingQueue(self._running_by_key)
        self.mask_budget = MaskBudget()
        self.adapters = AdapterPool(limits.adapter_slots)
        self.config = config
        self.limits = limits
        self.transferred_tokens = self.failed_transfers = 0
        self._stages, self._steps = config.pipeline_parallel_size, 0
        self._free_slots = list(reversed(range(config.max_num_seqs)))
        self._short_tokens = max(1, config.step_tokens // 4)  # the most uncomputed, in a short job
        # Those of `waiting` that looked short on joining it.
        self._waiting_short = WaitingQueue(self._running_by_key)
        self._last_added: Sequence | None = None  # the next may be another choice of its prompt
        self._admitted_tokens = self._admitted_grammars = 0  # in the step being planned
        self._preemptions = self._generated_tokens = self._draft_tokens = self._accepted_tokens = 0

    @property
    def load(self) -> Load:
        host = self.cache.host_tier
        return Load(
            running=len(self.running),
            waiting=len(self.waiting),
            kv_cache_tokens=self.cache.capacity_tokens,
            kv_cache_tokens_held=self.cache.held_tokens,
            preemptions=self._preemptions,
            generated_tokens=self._generated_tokens,
            guessed_tokens=self._draft_tokens,
            accepted_tokens=self._accepted_tokens,
            host_cache_tokens=host.size * BLOCK_TOKENS,
            host_cache_tokens_held=len(host) * BLOCK_TOKENS,
            restored_tokens=host.restored * BLOCK_TOKENS,
            transferred_tokens=self.transferred_tokens,
            failed_transfers=self.failed_transfers,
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
            self._running_by_key[sequence.request.key_name] -= 1
            self._release(sequence)

    def restart(self) -> None:
        """Forget all that has been computed. No step may be in flight."""
        for sequence in list(self.running.values()):
            self.remove(sequence.request.id)
            self.enqueue(sequence)
        self.cache.reset()

    def plan(self) -> Step:
        """The next step. Short jobs go first, so that a long prompt stalls none of them."""
        budget, preemptions = self.config.step_tokens, self._preemptions
        self._admitted_tokens = self._admitted_grammars = 0
        self._steps += 1
        self.cache.begin_step()
        # In this order, no sequence is preempted after it has been given a chunk of the step.
        for sequence in sorted(self.running.values(), key=_BY_URGENCY):
            if sequence.uncomputed_tokens > self._short_tokens and sequence.slot != NO_SLOT:
                self._grow(sequence)  # its window, if it has one
        running = sorted(self.running.values(), key=_BY_URGENCY)
        short_ones = [each for each in running if 0 < each.uncomputed_tokens <= self._short_tokens]
        long_ones = [each for each in running if each.uncomputed_tokens > self._short_tokens]

        if self._stages > 1:
            short_ones = self._micro_batch(short_ones)
        step = Step(self._continue(self.mask_budget.take_turn(short_ones), budget))
        # After a preemption there is no room, and the victim's last token may still be pending.
        may_admit = self._preemptions == preemptions
        if may_admit and long_ones:
            step.chunks.extend(self._admit((budget - step.tokens) // 2, only_short=True))
        step.chunks.extend(self._continue(long_ones, budget - step.tokens))
        if may_admit:
            step.chunks.extend(self._admit(budget - step.tokens, only_short=False))
        return Step(step.chunks, self.cache.take_moves()) if step else step

    def add_draft(self, chunk: Chunk, draft: Draft) -> Chunk:
        """`chunk`, lengthened by as much of `draft` as spare blocks hold: it preempts nobody.

        Its step must be settled before the next is planned.
        """
        sequence, span = self.running[chunk.request.id], chunk.span
        has_last_token = len(sequence.tokens) >= span.stop  # which a draft follows from
        lacks_states = draft.reads_states and (span.length > 1 or chunk.initial_tokens is not None)
        length = min(draft.length, self.cache.room_for_draft(sequence.blocks, span.stop))
        if lacks_states or not has_last_token or not length:
            return chunk
        draft, stop = (
            draft._replace(length=length, tokens=draft.tokens[:length]),
            span.stop + length,
        )
        more_tables, more_states = self.cache.extend_for_draft(sequence.blocks, span.stop, stop)
        if not draft.tokens:
            table = TableUpdate(0, sequence.blocks.tables[0].blocks[:])
            unread = Span(
                span.slot, sequence.drafted_tokens, span.stop - draft.reads_states, (table,)
            )
            draft = draft._replace(unread=unread)
        tables = tuple(map(TableUpdate.then, span.tables, more_tables))
        state = span.state and span.state._replace(targets=span.state.targets | more_states)
        return replace(
            chunk, span=span._replace(stop=stop, tables=tables, state=state), draft=draft
        )

    def settle(self, chunk: Chunk, output: Output) -> bool:
        """Take in a chunk's output and complete it. False if its request has ended meanwhile."""
        request_id = chunk.request.id
        sequence = self.running.get(request_id) or self.waiting.get(request_id)
        if sequence is None or sequence.request is not chunk.request:
            return False
        output.cached_tokens, output.queued_s = sequence.cached_tokens or 0, sequence.queued_s
        ends_mid_block = chunk.samples and chunk.span.stop % BLOCK_TOKENS
        if sequence.is_forked and ends_mid_block and sequence.slot != NO_SLOT:
            self.cache.keep_last_block(sequence.blocks, request_id)  # for its children to copy
        if chunk.draft:
            self._accept_draft(sequence, chunk.draft, output)
        if output.error is None and not output.finish_reason:  # as a false claim's has
            sequence.pending_tokens -= chunk.samples
            sequence.tokens.extend(token.id for token in output.tokens)
            self._generated_tokens += len(output.tokens)
            if chunk.samples or chunk.span.stop == sequence.final_length - 1:
                output.finish_reason = "stop" if output.vector else sequence.finish_reason
        if output.is_last:
            self.remove(request_id)
        return True

    def _accept_draft(self, sequence: Sequence, draft: Draft, output: Output) -> None:
        """Every token of `output` but the last was a draft token, and is computed already."""
        ends = (at for at, token in enumerate(output.tokens) if token.id in sequence.stop_tokens)
        accepted = next(ends, max(0, len(output.tokens) - 1))
        del output.tokens[accepted + 1 :]
        if draft.unread:
            # A draft model never reads its own last token. A head rereads, with true states.
            kept = 0 if draft.reads_states else min(accepted, draft.length - 1)
            sequence.drafted_tokens = draft.unread.stop + kept
        sequence.computed_tokens += accepted
        self._draft_tokens += draft.length
        self._accepted_tokens += accepted

    def _micro_batch(self, sequences: list[Sequence]) -> list[Sequence]:
        """A stage's share, of those whose tokens have all come back: the first stage needs them."""
        known = [each for each in sequences if not each.pending_tokens]
        known.sort(key=attrgetter("last_step"))
        return sorted(known[: -(-len(sequences) // self._stages)], key=_BY_URGENCY)

    def _continue(self, sequences: list[Sequence], budget: int) -> list[Chunk]:
        chunks = []
        for sequence in sequences:
            if budget <= 0 or sequence.slot == NO_SLOT:  # preempted, as is every less urgent one
                break
            count = sequence.chunk_tokens(budget)
            if self._grow(sequence):
                chunks.append(self._advance(sequence, count))
                budget -= count
        return chunks

    def _admit(self, budget: int, only_short: bool) -> list[Chunk]:
        """Start the head of the queue or, while that must wait, the short jobs behind it."""
        chunks, stuck = [], None
        while self.waiting and budget > 0 and self._may_admit:
            sequence = self.waiting.first
            if sequence is stuck or not self._start(sequence, only_short):
                stuck = sequence
                if not (passer := self._start_ahead_of(stuck)):
                    break
                sequence = passer
            count = sequence.chunk_tokens(budget)
            chunks.append(self._advance(sequence, count))
            budget -= count
        return chunks

    @property
    def _may_admit(self) -> bool:
        return bool(self._free_slots) and self._admitted_tokens < _MOST_TOKENS_ADMITTED_IN_A_STEP

    def _start_ahead_of(self, head: Sequence) -> Sequence | None:
        """Start the first short job, if only its later arrival puts it behind `head`."""
        if not self._waiting_short or self._is_crowded_out(head):
            return None
        short = self._waiting_short.first
        if short is head or short.place[:-1] != head.place[:-1]:
            return None
        return short if self._start(short, only_short=True) else None

    def _is_crowded_out(self, head: Sequence) -> bool:
        """Whether it would fit but for later arrivals. No more pass it then, so none starves."""
        later = [each for each in self.running.values() if each.arrival_index > head.arrival_index]
        if not self.adapters.can_hold(head.request.adapter):
            earlier = set(self.running.values()).difference(later)
            return len({each.adapter for each in earlier} - {None}) < self.limits.adapter_slots
        return self.cache.would_fit_without(head.length, [each.blocks for each in later])

    def _looks_short(self, sequence: Sequence) -> bool:
        """One look in the cache tells, since a prefix's later blocks are evicted first."""
        to_find = blocks_for(sequence.length - self._short_tokens)
        if to_find <= 0:
            return True
        may_be_cached = self.config.enable_prefix_caching and to_find <= sequence.reusable_blocks
        return may_be_cached and self.cache.has(sequence.digests.of(to_find - 1))

    def _dequeue(self, request_id: str) -> None:
        self.waiting.discard(request_id)
        self._waiting_short.discard(request_id)

    def _start(self, sequence: Sequence, only_short: bool) -> bool:
        """Reserve room for all its tokens at once: half a prompt would only be preempted."""
        if sequence.pending_tokens:  # it was preempted, and its last step is still in flight
            return False
        has_grammar = bool(sequence.request.params.grammar)
        if has_grammar and self._admitted_grammars >= self.mask_budget.rows:
            return False
        if not self.adapters.can_hold(sequence.request.adapter):
            return False
        hit = self.cache.find_prefix(sequence.names_of_blocks(), sequence.length)
        if only_short and sequence.length - hit.tokens > self._short_tokens:
            self._waiting_short.discard(sequence.request.id)  # its prefix may have been evicted
            return False
        if not (blocks := self.cache.allocate(sequence.length, hit, sequence.reusable_blocks)):
            return False
        sequence.stop_sharing()
        sequence.slot, sequence.blocks = self._free_slots.pop(), blocks
        sequence.adapter = self.adapters.hold(sequence.request.adapter)
        sequence.computed_tokens = hit.tokens
        if sequence.cached_tokens is None:
            sequence.cached_tokens = min(sequence.computed_tokens, len(sequence.request.prompt))
            sequence.queued_s = time.monotonic() - sequence.arrival
        self._admitted_tokens += sequence.length
        self._admitted_grammars += has_grammar
        self._dequeue(sequence.request.id)
        self.running[sequence.request.id] = sequence
        self._running_by_key[sequence.request.key_name] += 1
        return True

    def _grow(self, sequence: Sequence) -> bool:
        """Make room to go on, preempting the least urgent sequences, at worst this one."""
        computed = sequence.computed_tokens
        while not self.cache.extend(
            sequence.blocks, computed, computed + sequence.uncomputed_tokens
        ):
            victim = max(reversed(self.running.values()), key=_BY_URGENCY)
            self.remove(victim.request.id)
            self.enqueue(victim)
            self._preemptions += 1
            if victim is sequence:
                return False
        return True

    def _advance(self, sequence: Sequence, count: int) -> Chunk:
        """The chunk that computes the next `count` tokens, which from now on count as computed."""
        start, stop = sequence.computed_tokens, sequence.computed_tokens + count
        request, unscored, is_new = sequence.request, sequence.unscored, sequence.blocks.is_new
        updates = self.cache.advance(sequence.blocks, start, stop, self._digests_to_keep(sequence))
        span = Span(
            sequence.slot, start, stop, *updates, request.second_segment, adapter=sequence.adapter
        )
        if images := sequence.images:
            span = span._replace(
                tiles=images.runs_in(start, stop), rope_shift=images.rope_shift(start)
            )
        chunk = Chunk(
            request,
            span,
            initial_tokens=sequence.tokens[:] if is_new else None,
            scored=range(unscored.start, min(stop, unscored.stop)),
            samples=stop == sequence.length,
            generated=sequence.tokens[len(request.prompt) :] if request.params.reads_reply else (),
            tokens=sequence.tokens[start:stop] if self._stages > 1 else (),
        )
        sequence.last_step = self._steps
        sequence.unscored = unscored[len(chunk.scored) :]
        sequence.computed_tokens = stop
        sequence.pending_tokens += chunk.samples
        self._publish(sequence)
        return chunk

    def _digests_to_keep(self, sequence: Sequence) -> PrefixDigests | None:
        return sequence.digests if self.config.enable_prefix_caching or sequence.is_forked else None

    def _publish(self, sequence: Sequence) -> None:
        if digests := self._digests_to_keep(sequence):
            self.cache.publish(sequence.blocks, digests, sequence.known_computed_tokens)

    def _release(self, sequence: Sequence) -> None:
        self._publish(sequence)
        self.cache.free(
            sequence.blocks, self._digests_to_keep(sequence), sequence.known_computed_tokens
        )
        self._free_slots.append(sequence.slot)
        self.adapters.release(sequence.request.adapter)
        sequence.slot, sequence.blocks = NO_SLOT, Allocation()
        sequence.computed_tokens = sequence.drafted_tokens = 0
