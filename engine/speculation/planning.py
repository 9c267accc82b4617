"""Adds guessed tokens to a step that has rows to spare, and keeps those that prove right.

The sampler draws at every guessed position just as it would have without the guess, and a guess is
right only if it equals the draw. So guesses change when tokens are known, and never what they are.
"""

from dataclasses import replace

from lockstep.engine.request import Output
from lockstep.engine.scheduling.scheduler import Load, Scheduler
from lockstep.engine.scheduling.sequence import Sequence
from lockstep.engine.scheduling.step import Chunk, Guesses, Span, Step, tokens_in
from lockstep.engine.speculation.proposers import Guesser, Terms
from lockstep.kernels.layout import blocks_for

MOST_ROWS = 64
"""In a step with guesses. Each row needs logits, and a larger step is not replayed."""

# Reading the weights takes about as long as computing this many rows.
_FULL_CPU_ROWS = 8
_FULL_GPU_ROWS = 64


class Speculation:
    """With no guessers, it leaves every step as it is."""

    def __init__(self, scheduler: Scheduler, guessers: list[Guesser]) -> None:
        self.guessed_tokens = 0
        self.accepted_tokens = 0
        self._scheduler = scheduler
        self._guessers = guessers
        self._full_rows = _FULL_GPU_ROWS if scheduler.config.device == "cuda" else _FULL_CPU_ROWS
        self._steps = 0
        self._unsettled: dict[str, tuple[Sequence, Guesser]] = {}

    def counted_in(self, load: Load) -> Load:
        if not self.guessed_tokens:
            return load
        return replace(
            load, guessed_tokens=self.guessed_tokens, accepted_tokens=self.accepted_tokens
        )

    def awaits(self, step: Step) -> bool:
        """Whether to settle `step` before planning the next: it has guesses, or the next may."""
        if self._unsettled:
            return True
        terms = self._terms(step)
        return bool(terms and any(self._propose(chunk, terms) for chunk in step))

    def add_guesses(self, step: Step) -> Step:
        self._steps += bool(step)
        terms = self._terms(step)
        return [self._with_guesses(chunk, terms) for chunk in step] if terms else step

    def settle(self, chunk: Chunk, output: Output) -> None:
        """Call before the scheduler's. It counts on one new token, so tell it of the others."""
        if not chunk.guesses:
            return
        sequence, guesser = self._unsettled.pop(output.request_id)
        ends = [at for at, token in enumerate(output.tokens) if token.id in sequence.stop_tokens]
        hits = max(0, len(output.tokens) - 1)
        guesser.learn(sequence, hits, chunk.guesses.length, self._steps)
        if ends:
            del output.tokens[ends[0] + 1 :]
            hits = ends[0]
        sequence.computed_tokens += hits
        if chunk.guesses.unread:  # the draft model never reads its own last guess
            sequence.drafted_tokens = min(sequence.computed_tokens, chunk.span.stop - 1)
        self.guessed_tokens += chunk.guesses.length
        self.accepted_tokens += hits

    def _terms(self, step: Step) -> Terms | None:
        if not (self._guessers and step) or (rows := tokens_in(step)) >= self._full_rows:
            return None
        config = self._scheduler.config
        spare_rows = min(MOST_ROWS, config.step_tokens) - rows
        most = min(config.num_speculative_tokens, spare_rows // len(step))
        return Terms(most, 1 / self._full_rows, rows, self._steps)

    def _propose(self, chunk: Chunk, terms: Terms) -> tuple[Sequence, Guesser, Guesses] | None:
        sequence, params = self._scheduler.running.get(chunk.request.id), chunk.request.params
        if not (sequence and chunk.samples) or params.reads_reply or params.beam_width > 1:
            return None
        most = min(terms.most_guesses, sequence.final_length - sequence.length)
        for guesser in self._guessers:
            if guesses := guesser.propose(sequence, terms._replace(most_guesses=most)):
                return sequence, guesser, guesses
        return None

    def _with_guesses(self, chunk: Chunk, terms: Terms) -> Chunk:
        """Guesses take only blocks that are to spare: they preempt nobody."""
        if not (proposal := self._propose(chunk, terms)):
            return chunk
        (sequence, guesser, guesses), span = proposal, chunk.span
        if len(sequence.tokens) < span.stop:  # the token to guess from has not come back yet
            return chunk
        stop = span.stop + guesses.length
        blocks = self._scheduler.pool.take(max(0, blocks_for(stop) - len(sequence.blocks)), [])
        if blocks is None:
            return chunk
        sequence.blocks += blocks
        self._unsettled[chunk.request.id] = sequence, guesser
        if not guesses.tokens:
            unread = Span(span.slot, sequence.drafted_tokens, span.stop, 0, sequence.blocks[:])
            guesses = guesses._replace(unread=unread)
        span = span._replace(stop=stop, new_blocks=span.new_blocks + blocks)
        return replace(chunk, span=span, guesses=guesses)
