"""What the scheduler asks of the model for one step."""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from lockstep.engine.request import Request


class Span(NamedTuple):
    """Positions `start` to `stop` of a seat, whose block table gains `new_blocks`."""

    seat: int
    start: int
    stop: int
    first_new_block: int
    new_blocks: list[int]


@dataclass(frozen=True, slots=True)
class Chunk:
    """One request's part in a step. It shares nothing mutable with the scheduler."""

    request: Request
    span: Span
    tokens_to_seat: "array[int] | None"  # every token so far, when the seat is newly taken
    scored: range  # positions whose logits score the next prompt token
    samples: bool  # whether the last position's logits yield a new token
    generated: Sequence[int] = ()  # the reply so far, if its settings read it


Step = list[Chunk]
