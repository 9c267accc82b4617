"""A text's tokens, packed: as objects, a million would take 150 MB and stall each collection."""

import math
from array import array
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from lockstep.engine.request import Candidate, Token

_UNSCORED = math.inf  # which no log-probability is


class PlacedToken(NamedTuple):
    token: Token
    offset: int  # in characters, from the start of the text that it belongs to


@dataclass(slots=True)
class PlacedTokens:
    """A list of `PlacedToken`, kept as columns."""

    ids: "array[int]" = field(default_factory=lambda: array("i"))
    offsets: "array[int]" = field(default_factory=lambda: array("i"))
    _logprobs: "array[float]" = field(default_factory=lambda: array("d"))
    _ranks: "array[int]" = field(default_factory=lambda: array("i"))
    _alternative_counts: bytearray = field(default_factory=bytearray)
    _alternative_ids: "array[int]" = field(default_factory=lambda: array("i"))  # end to end
    _alternative_logprobs: "array[float]" = field(default_factory=lambda: array("d"))

    def __len__(self) -> int:
        return len(self.ids)

    def __iter__(self) -> Iterator[PlacedToken]:
        end = 0
        columns = self.ids, self.offsets, self.logprobs(), self._ranks, self._alternative_counts
        for token, offset, logprob, rank, count in zip(*columns, strict=True):
            own = slice(end, end := end + count)
            others = map(Candidate, self._alternative_ids[own], self._alternative_logprobs[own])
            yield PlacedToken(Token(token, logprob, tuple(others), rank), offset)

    @property
    def entries(self) -> int:
        """Tokens and their alternatives."""
        return len(self.ids) + len(self._alternative_ids)

    def logprobs(self) -> Iterator[float | None]:
        return (None if logprob == _UNSCORED else logprob for logprob in self._logprobs)

    def append(self, token: Token, offset: int = 0) -> None:
        self.ids.append(token.id)
        self.offsets.append(offset)
        self._logprobs.append(_UNSCORED if token.logprob is None else token.logprob)
        self._ranks.append(token.rank)
        self._alternative_counts.append(len(token.alternatives))
        for candidate in token.alternatives:
            self._alternative_ids.append(candidate.id)
            self._alternative_logprobs.append(candidate.logprob)

    def extend(self, later: "PlacedTokens") -> None:
        self.ids += later.ids
        self.offsets += later.offsets
        self._logprobs += later._logprobs
        self._ranks += later._ranks
        self._alternative_counts += later._alternative_counts
        self._alternative_ids += later._alternative_ids
        self._alternative_logprobs += later._alternative_logprobs
