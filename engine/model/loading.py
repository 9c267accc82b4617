"""Loads one rank's shard of the weights, a matrix at a time."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import reduce

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from lockstep.engine.checkpoint.tensors import ALL, TensorSource
from lockstep.engine.errors import StartupError
from lockstep.engine.model.alibi import alibi_slopes
from lockstep.engine.model.shard import Shard, Split
from lockstep.engine.model.spec import ModelSpec
from lockstep.engine.model.stored import Stored
from lockstep.engine.model.weights import FilterWeights, LayerWeights, Weights
from lockstep.kernels.interface import Kernels, Matrix, Norm

_DERIVED_SUFFIXES = ("inv_freq", "rope.freqs")  # old checkpoints store what the config determines


def load_weights(
    source: TensorSource,
    spec: ModelSpec,
    shard: Shard,
    kernels: Kernels,
    dtype: torch.dtype | None,
    context: int,
) -> Weights:
    """`dtype` None keeps the stored type."""
    loader, layout, size = _Loader(source, spec, shard, kernels, dtype), spec.layout, spec.head_size
    embedding = loader.token_table(layout.embedding)
    tied = spec.ties_embedding and f"{layout.output_head.name}.weight" not in source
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
        layers=[replace(loader, layer=number).layer_weights() for number in range(spec.layers)],
        final_norm=loader.norm(layout.final_norm),
        output_head=embedding
        if tied
        else loader.token_table(layout.output_head, spec.normalises_output_head),
    )
    if unused := sorted(
        name for name in source.unread if not name.endswith(_DERIVED_SUFFIXES + layout.unused)
    ):
        raise StartupError(
            f"the config has no place for {len(unused)} of the stored tensors, such as {unused[0]}"
        )
    return weights


@dataclass(frozen=True)
class _Loader:
    source: TensorSource
    spec: ModelSpec
    shard: Shard
    kernels: Kernels
    dtype: torch.dtype | None
    layer: int = 0
    expert: int = 0

    def token_table(self, stored: Stored, normalised: bool = False) -> Matrix:
        rows = self._matrix(stored, self.spec.vocabulary_size, self.shard.vocabulary.mine)
        if normalised:  # the result has more digits than the stored type
            rows = normalize(rows.float()).to(self.dtype or torch.float32)
        return self.kernels.pack([rows])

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
        return LayerWeights(
            attention_norm=self.norm(layout.attention_norm),
            qkv=self._fused(qkv[:2] if layout.filter else qkv, spec.has_qkv_bias),
            head_norm=Norm(torch.cat(gains), spec.norm_epsilon) if gains else None,
            filter=self._filter(layout.filter, self._fused(qkv[2:])) if layout.filter else None,
            attention_output=self._into_residual(
                layout.attention_output, query_width, shard.queries, spec.has_output_bias
            ),
            mlp_norm=self.norm(layout.mlp_norm) if layout.mlp_norm else None,
            router=self._fused([(layout.router, spec.experts, ALL)]) if layout.router else None,
            up=self._each_expert(_Loader._up),
            down=self._each_expert(_Loader._down),
        )

    def _up(self) -> Matrix:
        layout, size, mine = self.spec.layout, self.spec.mlp_size, self.shard.mlp.mine
        if layout.gate is None:
            return self._fused([(layout.up, size, mine)])
        return self.kernels.pack_gated(
            *_in_one_type([self._matrix(each, size, mine) for each in (layout.gate, layout.up)])
        )

    def _down(self) -> Matrix:
        return self._into_residual(self.spec.layout.down, self.spec.mlp_size, self.shard.mlp)

    def _each_expert(self, load: "Callable[[_Loader], Matrix]") -> Matrix:
        if not (count := self.spec.experts):
            return load(self)
        return self.kernels.pack_experts(
            (load(replace(self, expert=n)) for n in range(count)), count
        )

    def _filter(self, prefix: str, value: Matrix) -> FilterWeights:
        def convolution(name: str, outputs: int, inputs: int) -> Matrix:
            stored = Stored(f"{prefix}.{name}")
            taps = self._read(stored, "weight", (outputs, inputs, 2, 1), ALL, ALL, self.dtype)
            packed = self.kernels.pack([torch.cat(taps[..., 0].unbind(2), dim=1)])
            return replace(packed, bias=self._vector(stored, "bias", outputs))

        whole, half = self.spec.filter_widths
        convolutions = (convolution("conv1", half, whole), convolution("conv2", whole, half))
        norm = replace(self.norm(Stored(f"{prefix}.output_layernorm")), epsilon=1e-6)
        return FilterWeights(convolutions, norm, value)

    def _fused(self, parts: list[tuple[Stored, int, slice]], biased: bool = False) -> Matrix:
        """Each part comes with its number of outputs, and those that are this rank's."""
        packed = self.kernels.pack(_in_one_type([self._matrix(*part) for part in parts]))
        if not biased:
            return packed
        biases = [self._vector(stored, "bias", outputs, mine) for stored, outputs, mine in parts]
        return replace(packed, bias=torch.cat(biases))

    def _into_residual(
        self, stored: Stored, inputs: int, split: Split, biased: bool = False
    ) -> Matrix:
        hidden, by_inputs = self.spec.hidden_size, self.shard.splits_inputs
        rows, columns = (ALL, split.mine) if by_inputs else (self.shard.hidden.mine, ALL)
        packed = self.kernels.pack(
            [self._read(stored, "weight", (hidden, inputs), rows, columns, self.dtype)]
        )
        bias = self._vector(stored, "bias", hidden, rows) if biased else None
        # When ranks add their products together, only the first brings the bias.
        return packed if by_inputs and split.mine.start > 0 else replace(packed, bias=bias)

    def _matrix(self, stored: Stored, outputs: int, mine: slice) -> Tensor:
        return self._read(stored, "weight", (outputs, self.spec.hidden_size), mine, ALL, self.dtype)

    def _vector(self, stored: Stored, kind: str, size: int, mine: slice = ALL) -> Tensor:
        values = self._read(stored, kind, (size,), mine, ALL, None)
        return values.to(self.kernels.device, torch.float32, copy=True)

    def _read(
        self,
        stored: Stored,
        kind: str,
        shape: tuple[int, ...],
        mine: slice,
        columns: slice,
        dtype: torch.dtype | None,
    ) -> Tensor:
        def name(module: str) -> str:
            return f"{module.format(layer=self.layer, expert=self.expert)}.{kind}"

        if stored.rows is None or stored.height is None:
            return self.source.read(name(stored.name), shape, mine, columns, dtype)
        rows, shape = stored.rows[mine], (stored.height, *shape[1:])
        if stored.continued_in is None:
            return self.source.read(name(stored.name), shape, rows, columns, dtype)
        halves = np.split(
            rows % stored.height, [np.searchsorted(rows, stored.height)]
        )  # they ascend
        modules = (stored.name, stored.continued_in)
        return torch.cat(
            [
                self.source.read(name(module), shape, half, columns, dtype)
                for module, half in zip(modules, halves, strict=True)
            ]
        )


def _in_one_type(parts: list[Tensor]) -> list[Tensor]:
    widest = reduce(torch.promote_types, (part.dtype for part in parts))
    return [part.to(widest) for part in parts]
