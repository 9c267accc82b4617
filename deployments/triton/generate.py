"""Triton's `generate` and `generate_stream`: flat JSON in, flat JSON out."""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from itertools import islice
from typing import Any

from pydantic import RootModel
from starlette.requests import Request
from starlette.responses import JSONResponse, Response

from lockstep.deployments.errors import Failure
from lockstep.deployments.http import EventStream, event, read_body
from lockstep.deployments.served_model import ServedModel
from lockstep.deployments.triton.ensemble import Inference, Outputs
from lockstep.deployments.triton.inputs import INPUT_NAMES, Inputs
from lockstep.engine.errors import RequestError

_MOST_IGNORED = 64


class _Values(RootModel[dict[str, Any]]):
    pass


async def generate(request: Request, model: ServedModel, name: str, as_events: bool) -> Response:
    values = (await read_body(request, _Values)).root
    if not isinstance(parameters := values.pop("parameters", {}), dict):
        raise RequestError("parameters must be an object")
    values |= parameters
    envelope: dict[str, Any] = {"model_name": name, "model_version": "1"}
    if (request_id := values.pop("id", None)) is not None:
        envelope["id"] = str(request_id)
    if name == "ensemble":
        envelope |= {"sequence_id": 0, "sequence_start": False, "sequence_end": False}
    if ignored := _unknown_scalars(values):
        envelope["ignored_inputs"] = ignored

    inputs = Inputs.parse(values)
    if inputs.stream and not as_events:
        raise RequestError("stream needs the generate_stream route", "stream")
    inference = await Inference.prepare(model, [inputs])
    if as_events:
        return EventStream(_events(inference, envelope, inputs.stream))
    return JSONResponse(envelope | _flat(await inference.whole()))


def _unknown_scalars(values: dict[str, Any]) -> list[str]:
    """Triton takes these without a word, so clients send them. The reply names them."""
    unknown = list(islice((name for name in values if name not in INPUT_NAMES), _MOST_IGNORED + 1))
    for name in unknown:
        if len(unknown) > _MOST_IGNORED or not isinstance(values[name], str | int | float):
            raise RequestError(f"{name[:80]} is not an input of this model")
    return unknown


async def _events(
    inference: Inference, envelope: dict[str, Any], in_pieces: bool
) -> AsyncGenerator[bytes]:
    try:
        if not in_pieces:
            yield event(envelope | _flat(await inference.whole()))
            return
        async with aclosing(inference.stream()) as stream:
            async for news in stream:
                yield b"".join(event(envelope | _flat(outputs)) for outputs in news)
    except Exception as error:
        yield event(Failure.of(error).for_triton())


def _flat(outputs: Outputs) -> dict[str, Any]:
    """A tensor is a flat list, or with one element, a scalar."""
    flat = {
        name: [
            value for entry in entries for value in (entry if isinstance(entry, list) else [entry])
        ]
        for name, entries in outputs.items()
    }
    return {name: values[0] if len(values) == 1 else values for name, values in flat.items()}
