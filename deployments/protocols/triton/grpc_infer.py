"""KServe v2's inference messages over gRPC."""

from collections.abc import AsyncGenerator
from contextlib import aclosing

from lockstep.deployments.frontend.catalog import Caller
from lockstep.deployments.frontend.errors import naming_the_field
from lockstep.deployments.pacing import offload
from lockstep.deployments.protocols.triton.grpc_messages import MESSAGES, Message
from lockstep.deployments.protocols.triton.model import Tensors, TritonModel, chosen
from lockstep.deployments.protocols.triton.repository import find_model
from lockstep.deployments.protocols.triton.tensors import (
    MAX_ELEMENTS,
    MAX_TENSORS,
    Input,
    Parameters,
    Tensor,
    as_bytes,
    describe,
)
from lockstep.engine.errors import RequestError

_MAX_ID_CHARACTERS = 1024  # each piece of a stream repeats it
_INLINE_BYTES = 2**14  # a larger message is decoded on a thread


async def infer(caller: Caller, request: Message) -> Message:
    model, tensors = await _read(request)
    return _response(request, await model.run(await caller.model(), tensors), caller)


async def infer_in_pieces(caller: Caller, request: Message) -> AsyncGenerator[Message]:
    model, tensors = await _read(request)
    closes_empty = any(
        entry.key == "triton_enable_empty_final_response" and entry.value.bool_param
        for entry in request.parameters[:MAX_TENSORS]
    )
    async with aclosing(model.stream(await caller.model(), tensors)) as pieces:
        async for results, is_last in pieces:
            yield _piece(_response(request, results, caller), is_last and not closes_empty)
    if closes_empty:
        yield closing_piece(request)


def closing_piece(request: Message, error_message: str = "") -> Message:
    piece = _piece(_empty_response(request), is_final=True)
    piece.error_message = error_message
    return piece


async def _read(request: Message) -> tuple[TritonModel, Tensors]:
    model = find_model(request.model_name, request.model_version)
    inputs, raws = request.inputs, request.raw_input_contents
    if not 1 <= len(inputs) <= MAX_TENSORS or len(request.outputs) > MAX_TENSORS:
        raise RequestError(f"a request has 1 to {MAX_TENSORS} inputs, and at most as many outputs")
    if len(raws) not in (0, len(inputs)):
        raise RequestError("raw_input_contents must have one entry for each input, or none")
    if len(request.id) > _MAX_ID_CHARACTERS:
        raise RequestError(f"id is over {_MAX_ID_CHARACTERS} characters")
    wanted = [each.name for each in request.outputs]
    model.check_names([each.name for each in inputs], wanted)
    decoded = (
        (tensor.name, _decode(tensor, raws[index] if raws else None))
        for index, tensor in enumerate(inputs)
    )
    tensors = await offload(lambda: dict(decoded), request.ByteSize() > _INLINE_BYTES)
    return model, model.asking_for(wanted, tensors)


def _decode(tensor: Message, raw: bytes | None) -> Tensor:
    """An input tensor, whose values are either the `raw` bytes or its datatype's list."""
    lists = [values for _, values in tensor.contents.ListFields()]
    if len(lists) + (raw is not None) > 1:
        raise RequestError(f"the input {tensor.name} has its values in two places", tensor.name)
    with naming_the_field(dict.fromkeys(("shape", "datatype"), tensor.name)):
        described = Input(
            name=tensor.name,
            datatype=tensor.datatype,
            shape=tensor.shape[:MAX_TENSORS],
            data=lists[0][: MAX_ELEMENTS + 1] if lists else None,
            parameters=Parameters(binary_data_size=None if raw is None else len(raw)),
        )
    return described.decode(raw or b"")


def _empty_response(request: Message) -> Message:
    name, request_id = request.model_name[:200], request.id[:_MAX_ID_CHARACTERS]
    return MESSAGES["ModelInferResponse"](model_name=name, model_version="1", id=request_id)


def _response(request: Message, results: Tensors, caller: Caller) -> Message:
    response = _empty_response(request)
    if version := caller.request_context.weight_version:
        response.parameters.add(key="weight_version").value.string_param = version
    for name, tensor in chosen(results, [each.name for each in request.outputs]).items():
        response.outputs.add(**describe(name, tensor))
        response.raw_output_contents.append(as_bytes(tensor))
    return response


def _piece(response: Message, is_final: bool) -> Message:
    response.parameters.add(key="triton_final_response").value.bool_param = is_final
    return MESSAGES["ModelStreamInferResponse"](infer_response=response)
