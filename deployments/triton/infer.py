"""KServe v2's `infer` over HTTP."""

from typing import Any

from pydantic import BaseModel, Field
from pydantic_core import to_json
from starlette.requests import Request
from starlette.responses import Response

from lockstep.deployments.http import parse_body, read_bytes
from lockstep.deployments.served_model import ServedModel
from lockstep.deployments.triton.models import Tensors, TritonModel
from lockstep.deployments.triton.tensors import Input, Parameters, encode
from lockstep.engine.errors import RequestError

_HEADER_LENGTH = "inference-header-content-length"
_MAX_TENSORS = 64


class _Wanted(BaseModel):
    name: str = Field(max_length=200)
    parameters: Parameters = Parameters()


class _Header(BaseModel):
    id: str | None = None
    parameters: Parameters = Parameters()
    inputs: list[Input] = Field(min_length=1, max_length=_MAX_TENSORS, fail_fast=True)
    outputs: list[_Wanted] = Field([], max_length=_MAX_TENSORS, fail_fast=True)


async def infer(request: Request, served: ServedModel, name: str, model: TritonModel) -> Response:
    body = await read_bytes(request)
    stated = request.headers.get(_HEADER_LENGTH, str(len(body)))
    if not (
        stated.isascii() and stated.isdecimal() and len(stated) < 10 and int(stated) <= len(body)
    ):
        raise RequestError(
            "Inference-Header-Content-Length must be a number within the body's size"
        )
    header = parse_body(body[: int(stated)], _Header)
    for tensors, declared in ((header.inputs, model.inputs), (header.outputs, model.outputs)):
        if unknown := [tensor.name for tensor in tensors if tensor.name not in declared]:
            raise RequestError(f"{name} does not support the tensor {unknown[0]}", unknown[0])

    results = await model.run(served, _decode(header.inputs, body[int(stated) :]))
    outputs, binary = [], b""
    for wanted in header.outputs or [_Wanted(name=each) for each in results]:
        if wanted.name not in results:
            raise RequestError(f"{wanted.name} is produced only if its return_ input is true")
        own_choice = wanted.parameters.binary_data
        as_binary = header.parameters.binary_data_output if own_choice is None else own_choice
        description, raw = encode(wanted.name, results[wanted.name], as_binary)
        outputs.append(description)
        binary += raw

    answer: dict[str, Any] = {"model_name": name, "model_version": "1", "outputs": outputs}
    content = to_json(answer | ({} if header.id is None else {"id": header.id}))
    if not any("parameters" in output for output in outputs):
        return Response(content, media_type="application/json")
    return Response(
        content + binary,
        headers={_HEADER_LENGTH: str(len(content))},
        media_type="application/octet-stream",
    )


def _decode(inputs: list[Input], binary: bytes) -> Tensors:
    sizes = [tensor.parameters.binary_data_size or 0 for tensor in inputs]
    if sum(sizes) != len(binary):
        raise RequestError(
            f"the inputs' binary sizes do not add up to the {len(binary)} bytes sent"
        )
    tensors, start = {}, 0
    for tensor, size in zip(inputs, sizes, strict=True):
        tensors[tensor.name] = tensor.decode(binary[start : start + size])
        start += size
    return tensors
