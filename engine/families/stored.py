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
    kind: str = "weight"  # what the module calls a vector, if it is not its weight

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


def half_split(heads: int, head_size: int, rotated: int, is_interleaved: bool = True) -> Rows:
    """The order that turns rope on a head's first channels into the kernels' own kind.

    They pair channel i with i + head_size / 2. Channels that do not rotate go last in each half.
    Queries and keys are reordered alike, so their products are unchanged.
    """
    turning = np.arange(rotated)
    first, second = (turning[0::2], turning[1::2]) if is_interleaved else np.split(turning, 2)
    first_rest, second_rest = np.split(np.arange(rotated, head_size), 2)
    head = np.concatenate([first, first_rest, second, second_rest])
    return (np.arange(heads)[:, None] * head_size + head).ravel()


Rename = tuple[str, str | None]
"""A regular expression, and what replaces it in a tensor's name. None drops the tensor."""


@dataclass(frozen=True)
class TensorLayout:
    """How to view a checkpoint's tensors, so that they have the names and shapes of the spec."""

    renames: tuple[Rename, ...] = ()  # applied in order
    transposed: str | None = None  # matches the tensors whose matrices are `[inputs, outputs]`
    interleaves_gates: bool = False  # whether stacked experts alternate gate and up outputs

    def then(self, *renames: Rename) -> "TensorLayout":
        return replace(self, renames=self.renames + renames)
