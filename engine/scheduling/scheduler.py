"""Continuous batching by one rule: compute what each sequence owes, within a budget of tokens.

Prefill, decode and recovery from preemption differ only in how much is owed. A step may be planned
while the one before it runs. Steps run in order and always to their end, so a block or a seat
can be handed on, or a block shared, as soon as the step that settles it is planned.
"""

import math
import time
from dataclasses import dataclass

from lockstep.engine.config import EngineConfig
from lockstep.engine.limits import ModelLimits
from lockstep.engine.request import Output, Request
from lockstep.engine.scheduling.blocks import BlockPool
from lockstep.engine.scheduling.sequence import NO_SEAT, Sequence
from lockstep.engine.scheduling.step import Chunk, Span, Step, tokens_in
from lockstep.engine.scheduling.waiting import WaitingQueue
from lockstep.kernels.layout import BLOCK_TOKENS, blocks_for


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
        self.config = config
        self.limits = limits
        self._free_seats = list(reversed(range(config.max_num_seqs)))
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
        self.limits.check(request)
        sequence = Sequence(request, self.limits)
        if sequence.finish_reason and not sequence.unscored:
            return Output(request.id, finish_reason=sequence.finish_reason)
        self.waiting.add(sequence)
        return None

    def remove(self, request_id: str) -> None:
        self.waiting.discard(request_id)
        if sequence := self.running.pop(request_id, None):
            self._unseat(sequence)

    def plan(self) -> Step:
        """Short jobs go first, so a long prompt stalls neither a stream nor a short question."""
        budget, preemptions = self.config.step_tokens, self._preemptions
        short = max(1, budget // 4)
        owing = [sequence for sequence in self.running.values() if sequence.owed_tokens]
        long_ones = [sequence for sequence in owing if sequence.owed_tokens > short]

        step = self._continue([each for each in owing if each.owed_tokens <= short], budget)
        # After a preemption there is no room, and the victim's last token may still be pending.
        may_admit = self._preemptions == preemptions
        if may_admit and long_ones:
            step += self._admit(min(budget // 2, budget - tokens_in(step)), most_owed=short)
        step += self._continue(long_ones, budget - tokens_in(step))
        if may_admit:
            step += self._admit(budget - tokens_in(step))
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
            if budget == 0 or sequence.seat == NO_SEAT:  # preempted, as is every later one
                break
            count, known_blocks = min(sequence.owed_tokens, budget), len(sequence.blocks)
            if self._grow(sequence, sequence.computed_tokens + count):
                chunks.append(self._advance(sequence, count, known_blocks))
                budget -= count
        return chunks

    def _admit(self, budget: int, most_owed: float = math.inf) -> Step:
        chunks = []
        while self.waiting and budget > 0:
            sequence = self.waiting.first
            if not self._seat(sequence, most_owed):
                break
            count = min(sequence.owed_tokens, budget)
            chunks.append(self._advance(sequence, count, known_blocks=0))
            budget -= count
        return chunks

    def _seat(self, sequence: Sequence, most_owed: float) -> bool:
        """Reserve room for all its tokens at once: half a prompt would only be preempted."""
        if not self._free_seats:
            return False
        found = self.pool.find(sequence.names_of_blocks())
        reused = found[: sequence.reusable_blocks]
        computed_tokens = min(len(found) * BLOCK_TOKENS, sequence.length - 1)
        if sequence.length - computed_tokens > most_owed:
            return False
        blocks = self.pool.take(blocks_for(sequence.length) - len(reused), reused)
        if blocks is None:
            return False
        sequence.seat = self._free_seats.pop()
        sequence.blocks = blocks
        sequence.published_blocks = len(reused)
        sequence.copied_block = found[-1] if len(found) > len(reused) else None
        sequence.computed_tokens = computed_tokens
        if sequence.cached_tokens is None:
            sequence.cached_tokens = min(sequence.computed_tokens, len(sequence.request.prompt))
            sequence.queued_s = time.monotonic() - sequence.arrival
        self.waiting.discard(sequence.request.id)
        self.running[sequence.request.id] = sequence
        return True

    def _grow(self, sequence: Sequence, tokens: int) -> bool:
        """Make room for `tokens`, preempting the youngest sequences, at worst this one."""
        if (missing := blocks_for(tokens) - len(sequence.blocks)) <= 0:
            return True
        while (blocks := self.pool.take(missing, [])) is None:
            _, youngest = self.running.popitem()
            self._unseat(youngest)
            self.waiting.add(youngest)
            self._preemptions += 1
            if youngest is sequence:
                return False
        sequence.blocks += blocks
        return True

    def _advance(self, sequence: Sequence, count: int, known_blocks: int) -> Chunk:
        """`known_blocks` are in the seat's block table already: none, if the seat is new."""
        start, stop = sequence.computed_tokens, sequence.computed_tokens + count
        request, unscored = sequence.request, sequence.unscored
        new_blocks = sequence.blocks[known_blocks:]
        chunk = Chunk(
            request,
            Span(sequence.seat, start, stop, known_blocks, new_blocks, sequence.copied_block),
            tokens_to_seat=None if known_blocks else sequence.tokens[:],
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

    def _unseat(self, sequence: Sequence) -> None:
        self._publish(sequence)
        self.pool.release(sequence.blocks)
        self._free_seats.append(sequence.seat)
        sequence.seat, sequence.blocks = NO_SEAT, []
        sequence.computed_tokens = sequence.drafted_tokens = 0
