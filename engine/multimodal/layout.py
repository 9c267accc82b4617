"""Where a prompt's image tokens lie, for scheduling and for rope."""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from itertools import accumulate
from operator import attrgetter
from typing import NamedTuple

from lockstep.engine.request import Image


class TileRun(NamedTuple):
    """The positions of one tile's tokens, which are a grid, row by row."""

    start: int
    stop: int
    columns: int
    image: int
    tile: int

    @property
    def rope_saving(self) -> int:
        """Under M-RoPE, a grid takes up only as many positions as its longer side."""
        tokens = self.stop - self.start
        return tokens - max(self.columns, tokens // self.columns)


class ImageLayout:
    def __init__(self, images: Sequence[Image]) -> None:
        self._runs = [
            TileRun(start, start + image.rows * image.columns, image.columns, number, tile)
            for number, image in enumerate(images)
            for tile, start in enumerate(image.starts)
        ]
        self._savings = [0, *accumulate(run.rope_saving for run in self._runs)]

    def runs_in(self, start: int, stop: int) -> tuple[TileRun, ...]:
        """Those that have a position in this range."""
        end = bisect_left(self._runs, stop, key=attrgetter("start"))
        return tuple(self._runs[self._ended_by(start) : end])

    def rope_shift(self, position: int) -> int:
        """The savings of the runs that end at or before `position`."""
        return self._savings[self._ended_by(position)]

    def _ended_by(self, position: int) -> int:
        return bisect_right(self._runs, position, key=attrgetter("stop"))
