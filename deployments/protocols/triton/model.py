"""What a model is to KServe: named tensors in, named tensors out."""

from collections.abc import AsyncGenerator, Awaitable, Callable, Iterator
from dataclasses import dataclass
from typing import Any

from lockstep.deployments.frontend.served_model import ServedModel
from lockstep.deployments.protocols.triton.tensors import Tensor
from lockstep.engine.errors import RequestError

MAX_BATCH = 128
MAX_SEQUENCES = 1024

Tensors = dict[str, Tensor]
Declared = dict[str, tuple[str, list[int]]]  # by name: the datatype, and the shape of one row


@dataclass(frozen=True)
class TritonModel:
    """A model's declared tensors, and the function that runs it."""

    inputs: Declared
    outputs: Declared
    run: Callable[[ServedModel, Tensors], Awaitable[Tensors]]

    def check_names(self, inputs: list[str], outputs: list[str]) -> None:
        for names, known in ((inputs, self._input_names), (outputs, self.outputs)):
            for name in names:
                if name not in known:
                    raise RequestError(f"this model does not support the tensor {name[:200]}")
                if names.count(name) > 1:
                    raise RequestError(f"the tensor {name} is named twice")

    def asking_for(self, outputs: list[str], tensors: Tensors) -> Tensors:
        """The inputs that make it produce these outputs."""
        return tensors

    async def stream(
        self, model: ServedModel, tensors: Tensors
    ) -> AsyncGenerator[tuple[Tensors, bool]]:
        """Each response, and whether it is the last."""
        yield await self.run(model, tensors), True

    @property
    def _input_names(self) -> set[str]:
        return set(self.inputs)


def chosen(results: Tensors, wanted: list[str]) -> Tensors:
    """The outputs that a request names, or all if it names none."""
    return {name: results[name] for name in wanted or results}


def row_count(tensor: Tensor) -> int:
    """The tensor's batch size. A flat tensor is one row."""
    return len(tensor) if tensor.ndim > 1 else 1


def rows_of(tensors: Tensors) -> Iterator[dict[str, list[Any]]]:
    sizes = set(map(row_count, tensors.values()))
    if len(sizes) != 1 or not 1 <= (size := sizes.pop()) <= MAX_BATCH:
        raise RequestError(f"the inputs must share one batch size, from 1 to {MAX_BATCH}")
    flat = {name: tensor.reshape(size, tensor.size // size) for name, tensor in tensors.items()}
    return ({name: rows[row].tolist() for name, rows in flat.items()} for row in range(size))
