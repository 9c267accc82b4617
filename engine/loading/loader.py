"""Loads one rank's shard of the weights, a matrix at a time, into the kernels' layout."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import normalize

from lockstep.engine.checkpoint.tensors import ALL
from lockstep.engine.distributed.shard import Shard, Split
from lockstep.engine.errors import StartupError
from lockstep.engine.families.blocks.block import NormSpec
from lockstep.engine.families.rope import Rope
from lockstep.engine.families.stored import Stored
from lockstep.engine.loading.lora import AdapterSlots, Place
from lockstep.engine.loading.reader import Reader, Weight
from lockstep.kernels.interface import Kernels, UnlikeExpertsError
from lockstep.kernels.layout import Scheme
from lockstep.kernels.operands import Matrix, Norm
from lockstep.kernels.quantised import Quantised


class Part(NamedTuple):
    """One of the matrices that are fused side by side."""

    stored: Stored
    outputs: int
    mine: slice = ALL  # the outputs that are this rank's


@dataclass(frozen=True)
class WeightLoader:
    """What a block loads its weights with. `at` gives the loader for one layer or expert."""

    reader: Reader
    kernels: Kernels
    shard: Shard
    hidden_size: int
    context: int
    slots: AdapterSlots | None = None  # if its matrices can take adapters
    _stacked_experts: range = range(1)
    _rope_tables: dict[tuple[Rope, int, int] | Rope, Tensor] = field(default_factory=dict)

    def at(self, **place: Any) -> "WeightLoader":
        return replace(self, reader=replace(self.reader, **place))

    def for_qkv(self) -> "WeightLoader":
        return self.at(precision=self.reader.precision.of_qkv)

    def of_width(self, size: int) -> "WeightLoader":
        """For matrices that read, or write, something other than the residual stream."""
        return replace(self, hidden_size=size)

    def in_working_type(self, factor: float) -> float:
        return torch.tensor(factor, dtype=self.reader.dtype or self.kernels.activation_type).item()

    def vector(self, stored: Stored, size: int, mine: slice = ALL) -> Tensor:
        values = self.reader.tensor(stored, stored.kind, (size,), mine)
        return values.to(self.kernels.device, torch.float32, copy=True)

    def bias(self, stored: Stored, size: int, mine: slice = ALL) -> Tensor:
        return self.vector(replace(stored, kind="bias"), size, mine)

    def norm(self, spec: NormSpec, width: int | None = None) -> Norm:
        width = width or self.hidden_size
        if spec.stored is None:
            return Norm(torch.ones(width, device=self.kernels.device), spec.epsilon)
        gain = (self.vector(spec.stored, width) + spec.gain_offset) * spec.gain_scale
        return Norm(gain, spec.epsilon, self.bias(spec.stored, width) if spec.has_bias else None)

    def rotations(self, rope: Rope, head_size: int, rotated: int) -> Tensor:
        """`[positions, head_size]`. Layers with the same rope share one table."""
        if (key := (rope, head_size, rotated)) not in self._rope_tables:
            table = rope.rotations(head_size, self.context, rotated)
            self._rope_tables[key] = torch.from_numpy(table).to(self.kernels.device)
        return self._rope_tables[key]

    def query_scales(self, rope: Rope) -> Tensor | None:
        if rope.llama_4_scaling_beta and rope not in self._rope_tables:
            scales = torch.from_numpy(rope.query_scales(self.context))
            self._rope_tables[rope] = scales.to(self.kernels.device)
        return self._rope_tables.get(rope)

    def token_table(self, stored: Stored, tokens: Split, normalised: bool = False) -> Matrix:
        """An embedding or an output head."""
        reader = self.reader
        rows = reader.matrix(stored, (tokens.total, self.hidden_size), tokens.mine)
        if normalised:
            rows = _normalised(rows).to(reader.dtype or torch.float32)
        packed = self.kernels.pack([self._rounded(rows, reader.precision.tables)])
        del rows  # it may be a copy, as large as the next
        return self.kernels.compact(packed)

    def fused(self, parts: list[Part], biased: bool = False, is_rounded: bool = True) -> Matrix:
        """Matrices that read the residual stream, as one. `is_rounded` lets it be quantised."""
        packed = self.kernels.pack(self._side_by_side(parts, is_rounded))
        return self.adaptable(self._with_biases(packed, parts) if biased else packed, parts)

    def gated(self, gate: Part, up: Part, biased: bool = False) -> Matrix:
        packed = self.kernels.pack_gated(*self._side_by_side(parts := [gate, up], is_rounded=True))
        return self.adaptable(self._with_biases(packed, parts) if biased else packed, parts)

    def into_residual(self, stored: Stored, inputs: Split, biased: bool = False) -> Matrix:
        """A matrix that writes to the residual stream."""
        hidden, by_inputs = self.hidden_size, self.shard.splits_inputs
        rows, columns = (ALL, inputs.mine) if by_inputs else (self.shard.columns(hidden).mine, ALL)
        weight = self.reader.matrix(stored, (hidden, inputs.total), rows, columns)
        packed = self.kernels.pack([self._rounded(weight, self.reader.precision.layers)])
        packed = self.of_width(inputs.total).adaptable(
            packed, [Part(stored, hidden, rows)], columns
        )
        bias = self.bias(stored, hidden, rows) if biased else None
        # When ranks add their results together, only the first brings the bias.
        return packed if by_inputs and inputs.mine.start > 0 else replace(packed, bias=bias)

    def experts(self, held: range, load: "Callable[[WeightLoader], Matrix]") -> Matrix:
        """A stack of one matrix from each expert."""
        # The stack keeps the first expert's adapter slots, so those are made for all.
        first, plain = replace(self, _stacked_experts=held), replace(self, slots=None)
        loaded = (load((first if n == held.start else plain).at(expert=n)) for n in held)
        try:
            return self.kernels.pack_experts(loaded, len(held))
        except UnlikeExpertsError as error:
            raise StartupError(f"layer {self.reader.layer}: {error}") from error

    def adaptable(self, matrix: Matrix, parts: list[Part], columns: slice = ALL) -> Matrix:
        """`matrix`, with adapter slots if the model has them."""
        if self.slots is None:
            return matrix
        places = [
            [
                Place(module, (height, self.hidden_size), rows, columns)
                for part in parts
                for module, height, rows in replace(self.reader, expert=expert).places(*part)
            ]
            for expert in self._stacked_experts
        ]
        return self.slots.added_to(matrix, places)

    def _rounded(self, weight: Weight, scheme: Scheme | None) -> Weight:
        """What a publisher left unquantised stays so."""
        if scheme is None or isinstance(weight, Quantised) or self.reader.published:
            return weight
        return self.kernels.quantise(weight, scheme)

    def _with_biases(self, matrix: Matrix, parts: list[Part]) -> Matrix:
        return replace(matrix, bias=torch.cat([self.bias(*part) for part in parts]))

    def _side_by_side(self, parts: list[Part], is_rounded: bool) -> list[Weight]:
        reader, inputs = self.reader, self.hidden_size
        scheme = reader.precision.layers if is_rounded else None
        weights = [
            self._rounded(reader.matrix(stored, (outputs, inputs), mine), scheme)
            for stored, outputs, mine in parts
        ]
        return reader.of_one_kind(weights, [part.stored.name for part in parts])


def _normalised(rows: Weight) -> Tensor:
    """Rows of unit length, in float32: they have more digits than the stored type."""
    return normalize(rows.widened() if isinstance(rows, Quantised) else rows.float())
