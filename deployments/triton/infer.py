"""KServe v2's `infer` over HTTP."""

from typing import Any

from pydantic import BaseModel, Field
from pydantic_core import to_json
from starlette.requests import Request
from starlette.responses import Response

from lockstep.deployments.http import parse_body, read_bytes
from lockstep.deployments.served_model import ServedModel
from lockstep.deployments.triton.model import Tensors, TritonModel, chosen
from lockstep.deployments.triton.tensors import MAX_TENSORS, Input, Parameters, as_bytes, describe
from lockstep.engine.errors import RequestError

_HEADER_LENGTH = "inference-header-content-length"


class _Wanted(BaseModel):
    name: str = Field(max_length=200)
    parameters: Parameters = Parameters()


class InferHeader(BaseModel):
    id: str | None = None
    parameters: Parameters = Parameters()
    inputs: list[Input] = Field(min_length=1, max_length=MAX_TENSORS, fail_fast=True)
    outputs: list[_Wanted] = Field([], max_length=MAX_TENSORS, fail_fast=True)


async def infer(request: Request, served: ServedModel, name: str, model: TritonModel) -> Response:
    body = await read_bytes(request)
    stated = request.headers.get(_HEADER_LENGTH, str(len(body)))
    if not (
        stated.isascii() and stated.isdecimal() and len(stated) < 10 and int(stated) <= len(body)
    ):
        raise RequestError(
            "Inference-Header-Content-Length must be a number within the body's size"
        )
    header = parse_body(body[: int(stated)], InferHeader)
    wanted = [each.name for each in header.outputs]
    model.check_names([each.name for each in header.inputs], wanted)

    tensors = model.asking_for(wanted, _decode(header.inputs, body[int(stated) :]))
    results = await model.run(served, tensors)
    own_choices = {each.name: each.parameters.binary_data for each in header.outputs}
    outputs, binary = [], b""
    for output, tensor in chosen(results, wanted).items():
        own_choice = own_choices.get(output)
        if header.parameters.binary_data_output if own_choice is None else own_choice:
            binary += (raw := as_bytes(tensor))
            values: dict[str, Any] = {"parameters": {"binary_data_size": len(raw)}}
        else:
            values = {"data": tensor.ravel().tolist()}
        outputs.append(describe(output, tensor) | values)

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
