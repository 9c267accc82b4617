"""Where a checkpoint keeps each of the decoder's weights."""

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

Rows = NDArray[np.int64]


@dataclass(frozen=True, eq=False)
class Stored:
    """A module's rows, or some of them. Names lack `.weight`, and hold `{layer}` and `{expert}`."""

    name: str
    rows: Rows | None = None  # which stored rows these are, in order; None is all of them
    height: int | None = None  # of the stored tensor, if `rows` is given
    continued_in: str | None = None  # a second tensor of that height, whose rows follow

    def reordered(self, order: Rows) -> "Stored":
        if self.rows is None:
            return replace(self, rows=order, height=len(order))
        return replace(self, rows=self.rows[order])


def stacked(name: str, *heights: int) -> list[Stored]:
    """The parts of a tensor that holds one after another."""
    parts = np.split(np.arange(sum(heights)), np.cumsum(heights)[:-1])
    return [Stored(name, rows, sum(heights)) for rows in parts]


def grouped(name: str, groups: int, *heights: int) -> list[Stored]:
    """The parts of a tensor in which they take turns, with `heights` rows each in every group."""
    table = np.arange(groups * sum(heights)).reshape(groups, -1)
    return [
        Stored(name, rows.ravel(), table.size)
        for rows in np.split(table, np.cumsum(heights)[:-1], axis=1)
    ]


def half_split(heads: int, head_size: int, rotated: int) -> Rows:
    """The order that turns interleaved rope on a head's first channels into the kernels' own kind.

    They pair channel i with i + head_size / 2. Channels that do not rotate go last in each half.
    Queries and keys are reordered alike, so their products are unchanged.
    """
    first_rest, second_rest = np.split(np.arange(rotated, head_size), 2)
    head = np.concatenate(
        [np.arange(0, rotated, 2), first_rest, np.arange(1, rotated, 2), second_rest]
    )
    return (np.arange(heads)[:, None] * head_size + head).ravel()
