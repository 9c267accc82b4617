"""What the scheduler asks of the model for one step."""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from lockstep.engine.request import Output, Request, Token


class Span(NamedTuple):
    """Positions `start` to `stop` of a slot, whose block table gains `new_blocks`."""

    slot: int
    start: int
    stop: int
    first_new_block: int
    new_blocks: list[int]
    copied_block: int | None = None  # what the block that holds `start` must first be filled from


class Guesses(NamedTuple):
    """The last `length` tokens of a span: either these `tokens`, or the draft model's."""

    length: int
    tokens: Sequence[int] = ()
    unread: Span | None = None  # what the draft model must read to make them


@dataclass(frozen=True, slots=True)
class Chunk:
    """One request's part in a step. It shares nothing mutable with the scheduler."""

    request: Request
    span: Span
    initial_tokens: "array[int] | None"  # every token so far, when the slot is newly taken
    scored: range  # positions whose logits score the next prompt token
    samples: bool  # whether the last position's logits yield a new token
    generated: Sequence[int] = ()  # as much of the reply as has come back, if its settings read it
    guesses: Guesses | None = None

    @property
    def lacks_last_token(self) -> bool:
        """Whether `generated` is read, and the step before this one is still drawing its end."""
        known_tokens = len(self.request.prompt) + len(self.generated)
        return self.request.params.reads_reply and known_tokens < self.span.stop

    def draws(self) -> list["Chunk"]:
        """For each token that it may yield, the chunk as it would be if it ended there."""
        if not self.guesses:
            return [self] * self.samples
        stops = range(self.span.stop - self.guesses.length, self.span.stop + 1)
        return [replace(self, span=self.span._replace(stop=stop), guesses=None) for stop in stops]

    def blank_output(self) -> Output:
        return (BeamOutput if self.request.params.beam_width > 1 else Output)(self.request.id)


Step = list[Chunk]


def tokens_in(step: Step) -> int:
    return sum(chunk.span.stop - chunk.span.start for chunk in step)


class Continuation(NamedTuple):
    score: float  # the log-probability, after biases and penalties
    token: Token


@dataclass(slots=True)
class BeamOutput(Output):
    """What a chunk of a search yields. It never leaves the engine."""

    continuations: list[Continuation] = field(default_factory=list)  # the best first
