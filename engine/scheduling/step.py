"""What the scheduler asks of the model for one step."""

from array import array
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from lockstep.engine.kv_cache.block_pool import BlockMove
from lockstep.engine.kv_cache.block_table import TableUpdate
from lockstep.engine.kv_cache.recurrent_state import StateUpdate
from lockstep.engine.multimodal.layout import TileRun
from lockstep.engine.request import Output, Request, Token


class Span(NamedTuple):
    """Positions `start` to `stop` of a slot, and the blocks of the cache that they need."""

    slot: int
    start: int
    stop: int
    tables: tuple[TableUpdate, ...] = ()  # the full pool's, and then each window's
    state: StateUpdate | None = None
    second_segment: int = 0  # as in `Request`
    tiles: tuple[TileRun, ...] = ()  # the runs of image tokens that it meets
    rope_shift: int = 0  # at `start`, from those that came before
    adapter: tuple[int, str] | None = None  # its slot, and its digest

    @property
    def length(self) -> int:
        return self.stop - self.start


class Draft(NamedTuple):
    """The proposed tokens that end a span: `length` of them, these or else the draft model's."""

    length: int
    tokens: Sequence[int] = ()
    unread: Span | None = None  # what the draft model must read to make them
    reads_states: bool = False  # whether it is a head, which cannot read the last token's state yet


@dataclass(frozen=True, slots=True)
class Chunk:
    """One request's part in a step. It shares nothing mutable with the scheduler."""

    request: Request
    span: Span
    initial_tokens: "array[int] | None"  # every token so far, when the slot is newly taken
    scored: range  # positions whose logits score the next prompt token
    samples: bool  # whether its last position yields a new token, or ends a prompt to pool
    generated: Sequence[int] = ()  # as much of the reply as has come back, if its settings read it
    draft: Draft | None = None
    tokens: Sequence[int] = ()  # those of the span, short of any draft, if there are stages
    drafted: int = 0  # in one of `draws`, the draft tokens that it takes to be right

    @property
    def lacks_last_token(self) -> bool:
        """Whether `generated` is read, and the step before this one is still drawing its end."""
        known_tokens = len(self.request.prompt) + len(self.generated) + self.drafted
        return self.request.params.reads_reply and known_tokens < self.span.stop

    def draws(self) -> list["Chunk"]:
        """For each token that it may yield, the chunk as it would be if it ended there."""
        if not self.draft:
            return [self] * self.samples
        stops = range(self.span.stop - self.draft.length, self.span.stop + 1)
        return [
            replace(self, span=self.span._replace(stop=stop), draft=None, drafted=drafted)
            for drafted, stop in enumerate(stops)
        ]

    def blank_output(self) -> Output:
        return (BeamOutput if self.request.params.beam_width > 1 else Output)(self.request.id)


@dataclass(frozen=True, slots=True)
class Step:
    """The scheduler's output: one forward pass, and the sampling that follows it."""

    chunks: list[Chunk]
    moves: list[BlockMove] = field(default_factory=list)

    def __iter__(self) -> Iterator[Chunk]:
        return iter(self.chunks)

    def __len__(self) -> int:
        return len(self.chunks)

    @property
    def tokens(self) -> int:
        return sum(chunk.span.length for chunk in self.chunks)


class Continuation(NamedTuple):
    """A token that may follow a beam."""

    score: float  # the log-probability, after biases and penalties
    token: Token


@dataclass(slots=True)
class BeamOutput(Output):
    """What a chunk of a search yields. It never leaves the engine."""

    continuations: list[Continuation] = field(default_factory=list)  # the best first
