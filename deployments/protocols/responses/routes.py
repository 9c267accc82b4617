"""The routes of OpenAI's Responses API."""

import asyncio

from pydantic import TypeAdapter
from pydantic_core import to_json
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from lockstep.deployments.frontend.errors import NotFoundError, naming_the_field
from lockstep.deployments.frontend.turn import Turn
from lockstep.deployments.http.access import caller_of
from lockstep.deployments.http.bodies import MAX_BODY_BYTES, json_response, read_body
from lockstep.deployments.protocols.body import Json
from lockstep.deployments.protocols.responses.items import Item, ItemReference
from lockstep.deployments.protocols.responses.response import ModelResponse, response_id_of
from lockstep.deployments.protocols.responses.schema import ResponsesBody
from lockstep.deployments.protocols.responses.store import ResponseStore, Stored
from lockstep.engine.errors import RequestError

_ITEM: TypeAdapter[Item] = TypeAdapter(Item)
_SPELLINGS = {
    "grammar": "text.format",
    "max_tokens": "max_output_tokens",
    **dict.fromkeys(["messages", "content"], "input"),
    **dict.fromkeys(["name", "parameters"], "tools"),
}


def responses_routes(store: ResponseStore) -> list[Route]:
    async def create(request: Request) -> Response:
        body = await read_body(request, ResponsesBody, may_hold_images=True)
        model, tenant = await caller_of(request).model(body.model), _tenant_of(request)
        items = await _conversation(store, tenant, body)
        settings = body.sampling_settings()
        if body.max_output_tokens is not None:
            settings["max_tokens"] = body.max_output_tokens
        with naming_the_field(_SPELLINGS):
            chat = await asyncio.to_thread(body.chat_request, items)
            turn = await Turn.start(model, chat, settings, body.cache_salt)

        async def keep(response: Json) -> None:
            await store.put(tenant, Stored(response, items))

        is_kept = body.store and store.lifetime_s
        return await ModelResponse(model, body, turn, keep if is_kept else None).respond()

    async def stored(request: Request) -> Response:
        if request.query_params.get("stream", "false").lower() != "false":
            raise RequestError("stream: a stored response comes whole", "stream")
        response_id = request.path_params["id"]
        found = await store.get(_tenant_of(request), response_id, "id")
        if request.method != "DELETE":
            return await json_response(found.response)
        await store.delete(response_id)
        return JSONResponse({"id": response_id, "object": "response.deleted", "deleted": True})

    return [
        Route("/v1/responses", create, methods=["POST"]),
        Route("/v1/responses/{id}", stored, methods=["GET", "DELETE"]),
    ]


def _tenant_of(request: Request) -> str:
    return caller_of(request).request_context.tenant


async def _conversation(store: ResponseStore, tenant: str, body: ResponsesBody) -> list[Item]:
    """The previous response's input and output, and then this input, with references resolved."""
    items: list[Item] = []
    if body.previous_response_id:
        previous = await store.get(tenant, body.previous_response_id, "previous_response_id")
        earlier = [*previous.conversation, *previous.response["output"]]
        items += await asyncio.to_thread(lambda: list(map(_ITEM.validate_python, earlier)))
    outputs: dict[str, Json] = {}
    referred_bytes = 0
    for item in body.input:
        if isinstance(item, ItemReference):
            if item.id not in outputs:
                found = await store.get(tenant, response_id_of(item.id), "input")
                outputs |= {each["id"]: each for each in found.response["output"]}
            if item.id not in outputs:
                raise NotFoundError(f"input: there is no item {item.id[:80]!r}", "input")
            if (referred_bytes := referred_bytes + len(to_json(outputs[item.id]))) > MAX_BODY_BYTES:
                raise RequestError(f"input refers to over {MAX_BODY_BYTES} bytes of items", "input")
            item = _ITEM.validate_python(outputs[item.id])
        items.append(item)
    return items
