"""What a trainer says of the weights that it is about to broadcast. The fields are vLLM's."""

import math
from collections.abc import Iterator
from typing import Annotated, Literal, NamedTuple, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator

_ITEM_BYTES = {
    "float32": 4, "bfloat16": 2, "float16": 2, "float8_e4m3fn": 1,
    "int64": 8, "int32": 4, "int8": 1, "uint8": 1,
}  # fmt: skip
_MOST_TENSORS = 2**18
_MOST_TENSOR_BYTES = 2**36

Shape = Annotated[list[Annotated[int, Field(ge=0, lt=2**31)]], Field(max_length=8)]


class InitInfo(BaseModel):
    """Where the trainer, which is rank 0, awaits the server's ranks."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    master_address: str = Field(pattern=r"^[A-Za-z0-9_.:-]{1,253}$")
    master_port: int = Field(ge=1, le=65535)
    rank_offset: Literal[1] = 1
    world_size: int = Field(ge=2)
    packed: bool = False
    packed_buffer_size_bytes: int = Field(2**30, ge=1, le=2**33)
    packed_num_buffers: int = 2  # which concerns only the sender


class TensorInfo(NamedTuple):
    name: str
    dtype: str
    shape: list[int]

    @property
    def size_bytes(self) -> int:
        return math.prod(self.shape) * _ITEM_BYTES[self.dtype]


class UpdateInfo(BaseModel):
    """Whole tensors, by their names in a checkpoint, in the order in which they are sent."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    names: list[Annotated[str, Field(max_length=1024)]] = Field(
        max_length=_MOST_TENSORS, fail_fast=True
    )
    dtype_names: list[str] = Field(max_length=_MOST_TENSORS, fail_fast=True)
    shapes: list[Shape] = Field(max_length=_MOST_TENSORS, fail_fast=True)
    packed: bool | None = None  # older trainers say it here

    @model_validator(mode="after")
    def _check(self) -> Self:
        if not len(self.names) == len(self.dtype_names) == len(self.shapes):
            raise ValueError("names, dtype_names and shapes differ in length")
        for tensor in map(TensorInfo, self.names, self.dtype_names, self.shapes):
            if tensor.dtype not in _ITEM_BYTES:
                raise ValueError(f"{tensor.name} has the unsupported type {tensor.dtype[:80]}")
            if tensor.size_bytes > _MOST_TENSOR_BYTES:
                raise ValueError(f"{tensor.name} has over {_MOST_TENSOR_BYTES} bytes")
        return self

    def broadcasts(self, init: InitInfo) -> Iterator[list[TensorInfo]]:
        """The tensors of each. A packed one ends with the tensor that overfills the buffer."""
        is_packed = init.packed if self.packed is None else self.packed
        tensors, size_bytes = list[TensorInfo](), 0
        for tensor in map(TensorInfo, self.names, self.dtype_names, self.shapes):
            tensors.append(tensor)
            size_bytes += tensor.size_bytes
            if not is_packed or size_bytes > init.packed_buffer_size_bytes:
                yield tensors
                tensors, size_bytes = [], 0
        if tensors:
            yield tensors
