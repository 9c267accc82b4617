"""Loads one rank's shard of the weights, a matrix at a time, in the kernels' own layout."""

from dataclasses import dataclass
from functools import reduce

import torch
from torch import Tensor

from lockstep.engine.checkpoint.tensors import TensorSource
from lockstep.engine.errors import StartupError
from lockstep.engine.model.shard import Shard, Split
from lockstep.engine.model.spec import ModelSpec
from lockstep.kernels.interface import Kernels, Matrix

_DERIVED_SUFFIX = "rotary_emb.inv_freq"  # old checkpoints store it; the config determines it


@dataclass(frozen=True)
class LayerWeights:
    attention_norm: Tensor
    qkv: Matrix
    attention_output: Matrix
    mlp_norm: Tensor
    gate_and_up: Matrix
    down: Matrix


@dataclass(frozen=True)
class Weights:
    embedding: Matrix
    layers: list[LayerWeights]
    final_norm: Tensor
    output_head: Matrix

    @property
    def size_bytes(self) -> int:
        parts: list[Matrix | Tensor] = [self.embedding, self.final_norm, self.output_head]
        parts += [part for layer in self.layers for part in vars(layer).values()]
        return sum({id(part): part.data.nbytes for part in parts}.values())


def load_weights(
    files: TensorSource, spec: ModelSpec, shard: Shard, kernels: Kernels, dtype: torch.dtype | None
) -> Weights:
    names, hidden = spec.names, spec.hidden_size
    query_width = spec.query_heads * spec.head_size
    key_width = spec.key_value_heads * spec.head_size

    def rows(name: str, outputs: int, inputs: int, mine: slice) -> Tensor:
        return files.read(name, (outputs, inputs), mine, dtype)

    def into_residual(name: str, inputs: int, split: Split) -> Matrix:
        part = (slice(None), split.mine) if shard.splits_inputs else shard.hidden.mine
        return kernels.pack([files.read(name, (hidden, inputs), part, dtype)])

    def gain(name: str) -> Tensor:
        stored = files.read(name, (hidden,), slice(None), None)
        return stored.to(kernels.device, torch.float32, copy=True)

    def token_table(name: str) -> Matrix:
        return kernels.pack([rows(name, spec.vocabulary_size, hidden, shard.vocabulary.mine)])

    def layer(n: int) -> LayerWeights:
        qkv = _in_one_type(
            rows(names.query.format(n), query_width, hidden, shard.queries.mine),
            rows(names.key.format(n), key_width, hidden, shard.key_values),
            rows(names.value.format(n), key_width, hidden, shard.key_values),
        )
        gate_and_up = _in_one_type(
            rows(names.gate.format(n), spec.mlp_size, hidden, shard.mlp.mine),
            rows(names.up.format(n), spec.mlp_size, hidden, shard.mlp.mine),
        )
        return LayerWeights(
            attention_norm=gain(names.attention_norm.format(n)),
            qkv=kernels.pack(qkv),
            attention_output=into_residual(
                names.attention_output.format(n), query_width, shard.queries
            ),
            mlp_norm=gain(names.mlp_norm.format(n)),
            gate_and_up=kernels.pack_gated(*gate_and_up),
            down=into_residual(names.down.format(n), spec.mlp_size, shard.mlp),
        )

    embedding = token_table(names.embedding)
    tied = spec.ties_embedding and names.output_head not in files
    weights = Weights(
        embedding=embedding,
        layers=[layer(n) for n in range(spec.layers)],
        final_norm=gain(names.final_norm),
        output_head=embedding if tied else token_table(names.output_head),
    )
    if unused := sorted(name for name in files.unread if not name.endswith(_DERIVED_SUFFIX)):
        raise StartupError(
            f"config.json has no place for {len(unused)} of the stored tensors, such as {unused[0]}"
        )
    return weights


def _in_one_type(*parts: Tensor) -> list[Tensor]:
    widest = reduce(torch.promote_types, (part.dtype for part in parts))
    return [part.to(widest) for part in parts]
