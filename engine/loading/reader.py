"""Fetches the rows that a spec names, quantised if they are stored so or are wanted so."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import reduce

import numpy as np
import torch
from torch import Tensor

from lockstep.engine.checkpoint.quantised_tensors import QuantisedFiles
from lockstep.engine.checkpoint.tensors import ALL, TensorFiles, TensorSource
from lockstep.engine.errors import StartupError
from lockstep.engine.families.stored import Rows, Stored
from lockstep.engine.loading.precision import Precision
from lockstep.kernels.quantised import Quantised

Weight = Tensor | Quantised

_DERIVED_SUFFIXES = ("inv_freq", "rope.freqs")  # old checkpoints store what the config determines


@dataclass(frozen=True)
class Reader:
    """Reads the tensors of one layer or expert."""

    source: TensorSource
    precision: Precision
    dtype: torch.dtype | None  # of matrices that are not quantised; None keeps the stored type
    layer: int = 0
    expert: int = 0

    def finds(self, stored: Stored) -> bool:
        return f"{stored.name}.weight" in self.source or stored.name in (self.published or ())

    def tensor(
        self,
        stored: Stored,
        kind: str,
        shape: tuple[int, ...],
        mine: slice = ALL,
        dtype: torch.dtype | None = None,
    ) -> Tensor:
        parts = [
            self.source.read(f"{module}.{kind}", (height, *shape[1:]), rows, ALL, dtype)
            for module, height, rows in self.places(stored, shape[0], mine)
        ]
        return parts[0] if len(parts) == 1 else torch.cat(parts)

    def matrix(
        self, stored: Stored, shape: tuple[int, int], mine: slice = ALL, columns: slice = ALL
    ) -> Weight:
        """Part of a matrix, as it is stored. Only an unquantised one can be cut by `columns`."""
        (outputs, inputs), published = shape, self.published
        places = list(self.places(stored, outputs, mine))
        parts = [
            published.read(module, (height, inputs), rows)
            if published and module in published
            else self.source.read(f"{module}.weight", (height, inputs), rows, columns, self.dtype)
            for module, height, rows in places
        ]
        if len(parts) == 1:
            return parts[0]
        plain, quantised = _by_kind(self.of_one_kind(parts, [module for module, _, _ in places]))
        return torch.cat(plain) if plain else Quantised.joined(quantised)

    def of_one_kind(self, parts: list[Weight], modules: list[str]) -> list[Weight]:
        """`parts` in one type or scheme, ready to be fused into one matmul."""
        plain, quantised = _by_kind(parts)
        if not quantised:
            widest = reduce(torch.promote_types, (part.dtype for part in plain))
            return [part.to(widest) for part in plain]
        if plain or not all(part.scaling.is_like(quantised[0].scaling) for part in quantised):
            raise StartupError(
                f"{', '.join(map(self._named, modules))} must all be quantised or all not, "
                "and must have the same g_idx"
            )
        return parts

    def leftovers(self, harmless: tuple[str, ...]) -> set[str]:
        """The stored tensors that it has not read, though they look as if they mattered."""
        published = self.published
        return {
            name
            for name in list(self.source.unread)  # to judge one may read it
            if not name.endswith(_DERIVED_SUFFIXES + harmless)
            and not (published and published.is_needless(name))
        }

    @property
    def published(self) -> QuantisedFiles | None:
        """Random weights have no files, and are rounded to what the config describes."""
        if self.precision.published and isinstance(self.source, TensorFiles):
            return QuantisedFiles(self.source, self.precision.published)
        return None

    def _named(self, module: str) -> str:
        return module.format(layer=self.layer, expert=self.expert)

    def places(
        self, stored: Stored, outputs: int, mine: slice
    ) -> Iterator[tuple[str, int, slice | Rows]]:
        """Each module that holds some of the rows, its height, and which rows those are."""
        if stored.rows is None or stored.height is None:
            yield self._named(stored.name), outputs, mine
        elif stored.continued_in is None:
            yield self._named(stored.name), stored.height, stored.rows[mine]
        else:
            rows = stored.rows[mine]  # they ascend
            first, second = np.split(rows % stored.height, [np.searchsorted(rows, stored.height)])
            yield self._named(stored.name), stored.height, first
            yield self._named(stored.continued_in), stored.height, second


def refuse_leftovers(of_each_rank: Iterable[set[str] | None]) -> None:
    """Refuses tensors that no rank has read. None is for a rank with no part in their model."""
    known = [each for each in of_each_rank if each is not None]
    if unused := known and set.intersection(*known):
        raise StartupError(
            f"the config has no place for {len(unused)} of the stored tensors, "
            f"such as {min(unused)}"
        )


def _by_kind(parts: list[Weight]) -> tuple[list[Tensor], list[Quantised]]:
    return (
        [part for part in parts if isinstance(part, Tensor)],
        [part for part in parts if isinstance(part, Quantised)],
    )
