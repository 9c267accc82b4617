"""Loads one rank's shard of the weights, a matrix at a time."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import normalize

from lockstep.engine.checkpoint.tensors import ALL, TensorSource
from lockstep.engine.distributed.shard import Shard, Split
from lockstep.engine.errors import StartupError
from lockstep.engine.families.spec import ModelSpec
from lockstep.engine.families.stored import Stored
from lockstep.engine.loading.precision import AS_STORED, Precision
from lockstep.engine.loading.reader import Reader, Weight
from lockstep.engine.model.alibi import alibi_slopes
from lockstep.engine.model.weights import FilterWeights, LayerWeights, Weights
from lockstep.kernels.interface import Kernels, Matrix, Norm, UnlikeExpertsError
from lockstep.kernels.quantised import Quantised


def load_weights(
    source: TensorSource,
    spec: ModelSpec,
    shard: Shard,
    kernels: Kernels,
    dtype: torch.dtype | None,
    context: int,
    precision: Precision = AS_STORED,
) -> Weights:
    """`dtype` None keeps the stored type."""
    reader = Reader(source, precision, dtype, kernels.device)
    loader, layout, size = _Loader(reader, spec, shard, kernels), spec.layout, spec.head_size
    embedding = loader.token_table(layout.embedding)
    output_head = (  # before the layers, while there is most room for a passing copy of it
        embedding
        if spec.ties_embedding and not reader.finds(layout.output_head)
        else loader.token_table(layout.output_head, spec.normalises_output_head)
    )
    rotations = spec.rope.rotations(size, context, rotated=int(size * spec.rotated_share))
    slopes = alibi_slopes(spec.query_heads)[shard.queries.mine.start // size :][
        : shard.heads.queries
    ]
    weights = Weights(
        embedding=embedding,
        # Rounded to the working type first, as the model's own code does.
        embedding_scale=torch.tensor(
            spec.embedding_scale, dtype=dtype or kernels.activation_type
        ).item(),
        rotations=torch.from_numpy(rotations).to(kernels.device),
        alibi_slopes=torch.tensor(slopes, device=kernels.device) if spec.has_alibi else None,
        layers=[loader.at(layer=number).layer_weights() for number in range(spec.layers)],
        final_norm=loader.norm(layout.final_norm),
        output_head=output_head,
    )
    reader.refuse_leftovers(layout.unused)
    return weights


@dataclass(frozen=True)
class _Loader:
    reader: Reader
    spec: ModelSpec
    shard: Shard
    kernels: Kernels

    def at(self, **place: Any) -> "_Loader":
        return replace(self, reader=replace(self.reader, **place))

    def token_table(self, stored: Stored, normalised: bool = False) -> Matrix:
        reader, mine = self.reader, self.shard.vocabulary.mine
        rows = reader.matrix(stored, (self.spec.vocabulary_size, self.spec.hidden_size), mine)
        if normalised:
            rows = _normalised(rows).to(reader.dtype or torch.float32)
        packed = self.kernels.pack([reader.rounded(rows, reader.precision.tables)])
        del rows  # it may be a copy, as large as the next
        return self.kernels.compact(packed)

    def norm(self, stored: Stored) -> Norm:
        spec = self.spec
        gain = self._vector(stored, "weight", spec.hidden_size) + spec.gain_offset
        shift = self._vector(stored, "bias", spec.hidden_size) if spec.has_layer_norm else None
        return Norm(gain, spec.norm_epsilon, shift)

    def layer_weights(self) -> LayerWeights:
        spec, shard, layout = self.spec, self.shard, self.spec.layout
        query_width, key_width = (
            spec.query_heads * spec.head_size,
            spec.key_value_heads * spec.head_size,
        )
        qkv = [
            (layout.query, query_width, shard.queries.mine),
            (layout.key, key_width, shard.key_values),
            (layout.value, key_width, shard.key_values),
        ]
        gains = [
            self._vector(stored, "weight", spec.head_size) for stored in layout.head_norms or ()
        ]
        compact = self.kernels.compact
        return LayerWeights(
            attention_norm=self.norm(layout.attention_norm),
            qkv=compact(self._fused(qkv[:2] if layout.filter else qkv, spec.has_qkv_bias)),
            head_norm=Norm(torch.cat(gains), spec.norm_epsilon) if gains else None,
            filter=self._filter(layout.filter, self._fused(qkv[2:])) if layout.filter else None,
            attention_output=compact(
                self._into_residual(
                    layout.attention_output, query_width, shard.queries, spec.has_output_bias
                )
            ),
            mlp_norm=self.norm(layout.mlp_norm) if layout.mlp_norm else None,
            router=self._router(layout.router) if layout.router else None,
            up=compact(self._each_expert(_Loader._up)),
            down=compact(self._each_expert(_Loader._down)),
        )

    def _up(self) -> Matrix:
        layout, size, mine = self.spec.layout, self.spec.mlp_size, self.shard.mlp.mine
        if layout.gate is None:
            return self._fused([(layout.up, size, mine)])
        return self.kernels.pack_gated(
            *self._side_by_side([(each, size, mine) for each in (layout.gate, layout.up)])
        )

    def _router(self, stored: Stored) -> Matrix:
        shape = (self.spec.experts, self.spec.hidden_size)
        return self.kernels.pack([self.reader.matrix(stored, shape)])

    def _down(self) -> Matrix:
        return self._into_residual(self.spec.layout.down, self.spec.mlp_size, self.shard.mlp)

    def _each_expert(self, load: "Callable[[_Loader], Matrix]") -> Matrix:
        if not (count := self.spec.experts):
            return load(self)
        try:
            return self.kernels.pack_experts((load(self.at(expert=n)) for n in range(count)), count)
        except UnlikeExpertsError as error:
            raise StartupError(f"layer {self.reader.layer}: {error}") from error

    def _filter(self, prefix: str, value: Matrix) -> FilterWeights:
        def convolution(name: str, outputs: int, inputs: int) -> Matrix:
            stored = Stored(f"{prefix}.{name}")
            taps = self.reader.tensor(
                stored, "weight", (outputs, inputs, 2, 1), dtype=self.reader.dtype
            )
            packed = self.kernels.pack([torch.cat(taps[..., 0].unbind(2), dim=1)])
            return replace(packed, bias=self._vector(stored, "bias", outputs))

        whole, half = self.spec.filter_widths
        convolutions = (convolution("conv1", half, whole), convolution("conv2", whole, half))
        norm = replace(self.norm(Stored(f"{prefix}.output_layernorm")), epsilon=1e-6)
        return FilterWeights(convolutions, norm, self.kernels.compact(value))

    def _fused(self, parts: list[tuple[Stored, int, slice]], biased: bool = False) -> Matrix:
        """Each part comes with its number of outputs, and those that are this rank's."""
        packed = self.kernels.pack(self._side_by_side(parts))
        if not biased:
            return packed
        biases = [self._vector(stored, "bias", outputs, mine) for stored, outputs, mine in parts]
        return replace(packed, bias=torch.cat(biases))

    def _into_residual(
        self, stored: Stored, inputs: int, split: Split, biased: bool = False
    ) -> Matrix:
        hidden, by_inputs = self.spec.hidden_size, self.shard.splits_inputs
        rows, columns = (ALL, split.mine) if by_inputs else (self.shard.hidden.mine, ALL)
        weight = self.reader.matrix(stored, (hidden, inputs), rows, columns)
        packed = self.kernels.pack([self.reader.rounded(weight, self.reader.precision.layers)])
        bias = self._vector(stored, "bias", hidden, rows) if biased else None
        # When ranks add their results together, only the first brings the bias.
        return packed if by_inputs and split.mine.start > 0 else replace(packed, bias=bias)

    def _side_by_side(self, parts: list[tuple[Stored, int, slice]]) -> list[Weight]:
        reader, inputs = self.reader, self.spec.hidden_size
        weights = [
            reader.rounded(reader.matrix(stored, (outputs, inputs), mine), reader.precision.layers)
            for stored, outputs, mine in parts
        ]
        return reader.of_one_kind(weights, [stored.name for stored, _, _ in parts])

    def _vector(self, stored: Stored, kind: str, size: int, mine: slice = ALL) -> Tensor:
        values = self.reader.tensor(stored, kind, (size,), mine)
        return values.to(self.kernels.device, torch.float32, copy=True)


def _normalised(rows: Weight) -> Tensor:
    """The result has more digits than the stored type."""
    return normalize(rows.widened() if isinstance(rows, Quantised) else rows.float())
