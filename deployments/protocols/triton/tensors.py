"""KServe v2's tensors, as JSON and as binary."""

import math
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from typing import Annotated, Any

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, Field

from lockstep.deployments.http.json_writing import LazyList
from lockstep.engine.errors import RequestError

MAX_ELEMENTS = 2**20
MAX_PADDED_ELEMENTS = 2**24
MAX_TENSORS = 64
_ELEMENTS_AT_ONCE = 4096
_NUMBERS = {
    "BOOL": "?",
    **{f"INT{8 * size}": f"<i{size}" for size in (1, 2, 4, 8)},
    **{f"UINT{8 * size}": f"<u{size}" for size in (1, 2, 4, 8)},
    **{f"FP{8 * size}": f"<f{size}" for size in (2, 4, 8)},
}
_NAME_OF = {np.dtype(code): name for name, code in _NUMBERS.items()} | {np.dtype(object): "BYTES"}
_LENGTH_BYTES = 4

Tensor = NDArray[Any]  # BYTES tensors hold `str` objects


class Parameters(BaseModel):
    binary_data_size: int | None = Field(None, ge=0)
    binary_data: bool | None = None
    binary_data_output: bool = False


class Input(BaseModel):
    name: str = Field(max_length=200)
    datatype: str = Field(max_length=16)
    shape: list[Annotated[int, Field(ge=0, le=MAX_ELEMENTS)]] = Field(max_length=4)
    data: list[Any] | None = None
    parameters: Parameters = Parameters()

    def decode(self, raw: bytes) -> Tensor:
        """Its values. `raw` is its part of the binary data, if it has one."""
        try:
            if self.datatype not in (*_NUMBERS, "BYTES"):
                raise ValueError(f"{self.datatype} is not a datatype")
            if max(math.prod(self.shape), math.prod(_first_shape(self.data))) > MAX_ELEMENTS:
                raise ValueError(f"it has over {MAX_ELEMENTS} elements")
            return self._values(raw).reshape(self.shape)
        except (ValueError, TypeError, OverflowError) as error:
            raise RequestError(f"the input {self.name} is malformed: {error}", self.name) from error

    def _values(self, raw: bytes) -> Tensor:
        is_binary = self.parameters.binary_data_size is not None
        if self.datatype != "BYTES":
            dtype = _NUMBERS[self.datatype]
            return np.frombuffer(raw, dtype) if is_binary else np.array(self.data or [], dtype)
        if is_binary:
            return np.array(_split_texts(raw, math.prod(self.shape)), object)
        listed = [each.decode() if isinstance(each, bytes) else each for each in self.data or []]
        texts = np.array(listed, object)
        if not all(isinstance(text, str) for text in texts.flat):
            raise ValueError("BYTES elements must be strings")
        return texts


def describe(name: str, tensor: Tensor) -> dict[str, Any]:
    return {"name": name, "datatype": _NAME_OF[tensor.dtype], "shape": tensor.shape}


def as_bytes(tensor: Tensor) -> bytes:
    if tensor.dtype != object:
        return tensor.tobytes()
    texts = map(str.encode, tensor.flat)
    return b"".join(len(text).to_bytes(_LENGTH_BYTES, "little") + text for text in texts)


def as_list(tensor: Tensor) -> LazyList:
    flat, step = tensor.ravel(), 1 if tensor.dtype == object else _ELEMENTS_AT_ONCE
    parts = (flat[start : start + step].tolist() for start in range(0, len(flat), step))
    return LazyList(chain.from_iterable(parts), batch=step)


def is_large(tensors: Iterable[Tensor]) -> bool:
    """Whether to work on them off the event loop."""
    return sum(tensor.size for tensor in tensors) > _ELEMENTS_AT_ONCE


def padded(rows: Sequence[Sequence[Any]], dtype: type, filler: int = 0) -> Tensor:
    width = max(map(len, rows), default=0)
    if len(rows) * width > MAX_PADDED_ELEMENTS:
        raise RequestError(
            f"padding {len(rows)} rows to {width} tokens would make an output of over "
            f"{MAX_PADDED_ELEMENTS} elements: send long and short rows apart"
        )
    tensor: Tensor = np.full((len(rows), width), filler, dtype)
    for number, row in enumerate(rows):
        tensor[number, : len(row)] = row
    return tensor


def _first_shape(data: Any) -> Iterator[int]:
    """The shape that nested lists have, unless they are ragged."""
    while isinstance(data, list):
        yield len(data)
        data = next(iter(data), None)


def _split_texts(raw: bytes, count: int) -> list[str]:
    texts: list[str] = []
    start = 0
    while start < len(raw) and len(texts) < count:
        length = int.from_bytes(raw[start : start + _LENGTH_BYTES], "little")
        start += _LENGTH_BYTES + length
        texts.append(raw[start - length : start].decode())
    if start != len(raw):
        raise ValueError("its lengths do not add up to its size")
    return texts
