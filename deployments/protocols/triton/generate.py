"""Triton's `generate` and `generate_stream`: flat JSON in, flat JSON out."""

from array import array
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from functools import partial
from itertools import chain, islice
from typing import Any

from pydantic import RootModel
from starlette.requests import Request
from starlette.responses import Response

from lockstep.deployments.frontend.errors import Failure
from lockstep.deployments.frontend.served_model import ServedModel
from lockstep.deployments.http.bodies import EventStream, event, events, json_response, read_body
from lockstep.deployments.http.json_writing import LazyList
from lockstep.deployments.pacing import offload
from lockstep.deployments.protocols.triton.ensemble import Inference, Outputs
from lockstep.deployments.protocols.triton.inputs import INPUT_NAMES, Inputs
from lockstep.engine.errors import RequestError

_MAX_IGNORED = 64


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

    has_lists = any(isinstance(value, list) for value in values.values())
    inputs = await offload(partial(Inputs.parse, values), has_lists)
    if inputs.stream and not as_events:
        raise RequestError("stream needs the generate_stream route", "stream")
    inference = await Inference.prepare(model, [inputs])

    def wrap(outputs: Outputs) -> dict[str, Any]:
        return envelope | _flat(outputs) | {"weight_version": model.request_context.weight_version}

    if as_events:
        return EventStream(_events(inference, wrap, inputs.stream))
    return await json_response(wrap(await inference.whole()))


def _unknown_scalars(values: dict[str, Any]) -> list[str]:
    """The inputs to ignore. Triton takes them without a word, so clients send them."""
    unknown = list(islice((name for name in values if name not in INPUT_NAMES), _MAX_IGNORED + 1))
    for name in unknown:
        if len(unknown) > _MAX_IGNORED or not isinstance(values[name], str | int | float):
            raise RequestError(f"{name[:80]} is not an input of this model")
    return unknown


async def _events(
    inference: Inference, wrap: Callable[[Outputs], dict[str, Any]], in_pieces: bool
) -> AsyncGenerator[bytes]:
    try:
        if not in_pieces:
            async for write in events([wrap(await inference.whole())]):
                yield write
            return
        async with aclosing(inference.stream()) as stream:
            async for responses in stream:
                async for write in events(map(wrap, responses)):
                    yield write
    except Exception as error:
        yield event(Failure.of(error).for_triton())


def _flat(outputs: Outputs) -> dict[str, Any]:
    """Each output as a flat list, or if it has one element, as a scalar."""

    def flat(entries: list[Any]) -> Any:
        rows = [entry if isinstance(entry, array) else [entry] for entry in entries]
        values = chain.from_iterable(rows)
        return next(values) if sum(map(len, rows)) == 1 else LazyList(values)

    return {name: flat(entries) for name, entries in outputs.items()}
