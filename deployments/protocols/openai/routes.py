"""The OpenAI routes."""

from functools import partial
from itertools import starmap
from typing import Any, cast

from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from lockstep.deployments.http.access import caller_of
from lockstep.deployments.http.bodies import json_response, read_body
from lockstep.deployments.protocols.openai.chat import Chat
from lockstep.deployments.protocols.openai.completions import Completion
from lockstep.deployments.protocols.openai.schema import ChatBody, CompletionBody
from lockstep.deployments.protocols.openai.tokens import DetokenizeBody, EncodeBody, TokenizeBody
from lockstep.deployments.protocols.openai.verify import VerifyBody
from lockstep.deployments.routing.router import Router


def openai_routes() -> list[Route]:
    async def completions(request: Request) -> Response:
        body = await read_body(request, CompletionBody)
        call = await Completion.prepare(await caller_of(request).model(body.model), body)
        return await call.respond()

    async def chat(request: Request) -> Response:
        body = await read_body(request, ChatBody, may_hold_images=True)
        call = await Chat.prepare(await caller_of(request).model(body.model), body)
        return await call.respond()

    async def verify(request: Request) -> Response:
        body = await read_body(request, VerifyBody, may_hold_images=True)
        return JSONResponse(await body.answer(caller_of(request)))

    async def with_tokens(
        schema: type[TokenizeBody | DetokenizeBody | EncodeBody], request: Request
    ) -> Response:
        body = cast(
            TokenizeBody | DetokenizeBody | EncodeBody,
            await read_body(request, schema, schema is TokenizeBody),
        )
        model = await caller_of(request).model(body.model, task=None)
        return await json_response(await body.answer(model))

    async def tokenizer_info(request: Request) -> Response:
        model = await caller_of(request).model(request.query_params.get("model"), task=None)
        return JSONResponse(model.tokenizer.named_tokens | {"chat_template": model.chat_template})

    async def list_models(request: Request) -> Response:
        cards = starmap(_card, caller_of(request).by_name.items())
        return JSONResponse({"object": "list", "data": list(cards)})

    async def get_model(request: Request) -> Response:
        name = request.path_params["name"]
        return JSONResponse(_card(name, caller_of(request).router(name)))

    return [
        Route("/v1/completions", completions, methods=["POST"]),
        Route("/v1/chat/completions", chat, methods=["POST"]),
        Route("/v1/verify", verify, methods=["POST"]),
        Route("/tokenize", partial(with_tokens, TokenizeBody), methods=["POST"]),
        Route("/detokenize", partial(with_tokens, DetokenizeBody), methods=["POST"]),
        Route("/v1/encode", partial(with_tokens, EncodeBody), methods=["POST"]),
        Route("/tokenizer_info", tokenizer_info),
        Route("/v1/models", list_models),
        Route("/v1/models/{name:path}", get_model),
    ]


def _card(name: str, router: Router) -> dict[str, Any]:
    return {
        "id": name,
        "object": "model",
        "created": router.created,
        "owned_by": "lockstep",
        "max_model_len": router.max_model_len,
        "parent": None if name in router.config.names else router.config.name,  # of an adapter
    }
