"""The Anthropic routes."""

import asyncio

from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from lockstep.deployments.frontend.errors import naming_the_field
from lockstep.deployments.frontend.turn import Turn
from lockstep.deployments.http.access import caller_of
from lockstep.deployments.http.bodies import read_body
from lockstep.deployments.protocols.anthropic.message import Message
from lockstep.deployments.protocols.anthropic.schema import CountBody, MessagesBody

_SPELLINGS = {"grammar": "output_config.format", "stop": "stop_sequences", "parameters": "tools"}


def anthropic_routes() -> list[Route]:
    async def messages(request: Request) -> Response:
        body = await read_body(request, MessagesBody, may_hold_images=True)
        model = await caller_of(request).model(body.model)
        settings = body.sampling_settings() | {"stop": body.stop_sequences + body.stop}
        with naming_the_field(_SPELLINGS):
            chat = await asyncio.to_thread(body.chat_request)
            turn = await Turn.start(model, chat, settings, body.cache_salt, cuts_to_context=True)
        return await Message(model, body, turn).respond()

    async def count_tokens(request: Request) -> Response:
        body = await read_body(request, CountBody, may_hold_images=True)
        model = await caller_of(request).model(body.model)
        with naming_the_field(_SPELLINGS):
            tokens = await model.encode_chat(await asyncio.to_thread(body.chat_request))
        return JSONResponse({"input_tokens": len(tokens)})

    return [
        Route("/v1/messages", messages, methods=["POST"]),
        Route("/v1/messages/count_tokens", count_tokens, methods=["POST"]),
    ]
