"""One rank's adapter slots: room beside each matrix, and what goes into it from an adapter.

A rank has all of `a` and its own outputs of `b`, so adapters are as exact as the matrices are.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from lockstep.engine.checkpoint.peft import Adapter, Factors
from lockstep.engine.checkpoint.tensors import ALL
from lockstep.engine.errors import StartupError
from lockstep.engine.families.stored import Rows
from lockstep.kernels.interface import Kernels
from lockstep.kernels.operands import LORA_RANK_UNIT, LoRA, Matrix


class Place(NamedTuple):
    """The piece of a stored module that one part of a matrix holds."""

    module: str
    shape: tuple[int, int]  # of the module: its outputs and inputs
    rows: slice | Rows = ALL
    columns: slice = ALL
    is_transposed: bool = False  # whether the part's outputs are the module's inputs

    @property
    def size(self) -> tuple[int, int]:
        """The part's outputs and inputs."""
        height, width = self.shape
        rows = len(range(height)[self.rows] if isinstance(self.rows, slice) else self.rows)
        columns = len(range(width)[self.columns])
        return (columns, rows) if self.is_transposed else (rows, columns)


class _Target(NamedTuple):
    lora: LoRA
    places: Sequence[Sequence[Place]]  # by expert, and then by part


@dataclass(frozen=True)
class AdapterSlots:
    """Gives matrices their slots as they are loaded, and later fills those."""

    kernels: Kernels
    count: int
    max_rank: int
    shapes: dict[str, tuple[int, int]]  # of every module that can be adapted, on any rank
    _targets: list[_Target]

    @classmethod
    def empty(cls, kernels: Kernels, count: int, max_rank: int) -> "AdapterSlots":
        return cls(kernels, count, max_rank, {}, [])

    @property
    def size_bytes(self) -> int:
        return sum(it.a.nbytes + it.b.nbytes + it.scales.nbytes for it, _ in self._targets)

    def added_to(self, matrix: Matrix, places: Sequence[Sequence[Place]]) -> Matrix:
        return replace(matrix, lora=self.allocate(places))

    def allocate(self, places: Sequence[Sequence[Place]]) -> LoRA:
        self.shapes.update((place.module, place.shape) for parts in places for place in parts)
        copies, parts, rank = self.count * len(places), len(places[0]), _padded(self.max_rank)
        edges = 0, *accumulate(place.size[0] for place in places[0])
        ranks = torch.zeros(copies, parts, dtype=torch.int32, device=self.kernels.device)
        empty, dtype = self.kernels.empty, self.kernels.activation_type
        a = empty(copies, parts, rank, places[0][0].size[1], dtype=dtype)
        b = empty(copies, rank, edges[-1], dtype=dtype)
        scales = empty(copies, edges[-1], dtype=torch.float32)
        self._targets.append(_Target(lora := LoRA(a, b, scales, ranks, edges), places))
        return lora

    def check(self, adapter: Adapter) -> None:
        """Refuses an adapter that does not fit."""
        for module, (name, a, b, scale, magnitudes) in adapter.modules.items():
            if module not in self.shapes:
                raise StartupError(f"it adapts {name[:200]}, and this model has no such matrix")
            if (len(b), a.shape[1]) != (shape := self.shapes[module]):
                raise StartupError(
                    f"it is for another base model: its {name} maps {a.shape[1]} inputs to "
                    f"{len(b)} outputs, and this model's {shape[1]} to {shape[0]}"
                )
            if len(a) > self.max_rank:
                raise StartupError(
                    f"{name} has rank {len(a)}, but --max-lora-rank is {self.max_rank}"
                )
            if magnitudes is not None and magnitudes.numel() != len(b):
                raise StartupError(
                    f"{name} has {len(b)} outputs, and {magnitudes.numel()} magnitudes"
                )
            peak = max(float(a.abs().max()), abs(scale) * float(b.abs().max()))
            if peak > torch.finfo(self.kernels.activation_type).max:
                raise StartupError(f"{name} is too large for {self.kernels.activation_type}")
        for place in (it for _, places in self._targets for parts in places for it in parts):
            factors = adapter.modules.get(place.module)
            if place.is_transposed and factors and factors.magnitudes is not None:
                raise StartupError(f"DoRA cannot adapt {factors.name}, which attention absorbs")
        self._require_every_layer(adapter)

    def fill(self, slot: int, adapter: Adapter) -> None:
        for lora, places in self._targets:
            ranks = np.zeros((len(places), len(places[0])), np.int32)
            for expert, part in np.ndindex(ranks.shape):
                place, copy = places[expert][part], slot * len(places) + expert
                if factors := adapter.modules.get(place.module):
                    scales = adapter.dora_scales.get(place.module)
                    _write(lora, copy, part, place, factors, scales)
                    ranks[expert, part] = len(factors.a)
            lora.ranks[slot * len(places) : (slot + 1) * len(places)] = torch.from_numpy(ranks)

    def _require_every_layer(self, adapter: Adapter) -> None:
        everywhere = {
            _in_any_layer(module)
            for module, factors in adapter.modules.items()
            if adapter.config.targets_every_layer_of(factors.name)
        }
        for module in sorted(self.shapes.keys() - adapter.modules.keys()):
            if _in_any_layer(module) in everywhere:
                raise StartupError(
                    f"it has no factors for {module}, which its config targets: "
                    "it is incomplete, or for another base model"
                )


def _write(
    lora: LoRA, copy: int, part: int, place: Place, factors: Factors, scales: Tensor | None
) -> None:
    rank, own = len(factors.a), slice(*lora.edges[part : part + 2])
    a, b = factors.a[:, place.columns], (factors.b[place.rows].float() * factors.scale).T
    a, b = (b, a) if place.is_transposed else (a, b)
    lora.a[copy, part, :rank], lora.b[copy, :rank, own] = a, b
    if padding := range(rank, _padded(rank)):
        lora.a[copy, part, rank : padding.stop] = lora.b[copy, rank : padding.stop, own] = 0
    lora.scales[copy, own] = 1 if scales is None else scales[place.rows]


def _padded(rank: int) -> int:
    return rank + -rank % LORA_RANK_UNIT


def _in_any_layer(module: str) -> str:
    return re.sub(r"\b\d+\b", "*", module)
