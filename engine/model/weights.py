"""One rank's weights, in the kernels' own layout."""

from collections.abc import Iterator
from dataclasses import dataclass, is_dataclass

from torch import Tensor

from lockstep.kernels.interface import Matrix, Norm


@dataclass(frozen=True)
class FilterWeights:
    """Yuan's filter makes queries and keys of a token and the two before it, and leaves values."""

    convolutions: tuple[Matrix, Matrix]  # each over a row's predecessor and the row
    norm: Norm
    value: Matrix


@dataclass(frozen=True)
class LayerWeights:
    attention_norm: Norm
    qkv: Matrix  # without the values, if there is a filter
    head_norm: Norm | None
    filter: FilterWeights | None
    attention_output: Matrix
    mlp_norm: Norm | None
    router: Matrix | None
    up: Matrix  # with the gate, if there is one
    down: Matrix


@dataclass(frozen=True)
class Weights:
    embedding: Matrix
    embedding_scale: float
    rotations: Tensor  # [positions, head_size]
    alibi_slopes: Tensor | None
    layers: list[LayerWeights]
    final_norm: Norm
    output_head: Matrix

    @property
    def size_bytes(self) -> int:
        learnt = _tensors_in([self.embedding, self.layers, self.final_norm, self.output_head])
        return sum({id(tensor): tensor.nbytes for tensor in learnt}.values())


def _tensors_in(value: object) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif is_dataclass(value):
        yield from _tensors_in(list(vars(value).values()))
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _tensors_in(item)
