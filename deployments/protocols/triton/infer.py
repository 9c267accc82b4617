"""KServe v2's `infer` over HTTP."""

from functools import partial
from typing import Any

from pydantic import BaseModel, Field
from starlette.requests import Request
from starlette.responses import Response

from lockstep.deployments.frontend.served_model import ServedModel
from lockstep.deployments.http.bodies import WholeResponse, gathered, parse_body, read_bytes
from lockstep.deployments.http.json_writing import json_pieces
from lockstep.deployments.pacing import offload, paced
from lockstep.deployments.protocols.triton.model import Tensors, TritonModel, chosen
from lockstep.deployments.protocols.triton.tensors import (
    MAX_TENSORS,
    Input,
    Parameters,
    as_bytes,
    as_list,
    describe,
)
from lockstep.engine.errors import RequestError
from lockstep.engine.json_reading import PIECE_BYTES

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
    header = await parse_body(body[: int(stated)], InferHeader)
    wanted = [each.name for each in header.outputs]
    model.check_names([each.name for each in header.inputs], wanted)

    decode = partial(_decode, header.inputs, body[int(stated) :])
    tensors = await offload(decode, len(body) > PIECE_BYTES)
    results = await model.run(served, model.asking_for(wanted, tensors))
    own_choices = {each.name: each.parameters.binary_data for each in header.outputs}
    outputs, binary = [], []
    async for output, tensor in paced(chosen(results, wanted).items()):
        own_choice = own_choices.get(output)
        if header.parameters.binary_data_output if own_choice is None else own_choice:
            binary.append(raw := as_bytes(tensor))
            values: dict[str, Any] = {"parameters": {"binary_data_size": len(raw)}}
        else:
            values = {"data": as_list(tensor)}
        outputs.append(describe(output, tensor) | values)

    answer: dict[str, Any] = {"model_name": name, "model_version": "1", "outputs": outputs}
    writes = await gathered(json_pieces(answer | ({} if header.id is None else {"id": header.id})))
    if not binary:
        return WholeResponse(writes)
    headers = {_HEADER_LENGTH: str(sum(map(len, writes)))}
    return WholeResponse(writes + await gathered(binary), headers, "application/octet-stream")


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
