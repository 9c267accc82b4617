"""The OpenAI routes."""

from functools import partial
from typing import Any, cast

from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from lockstep.deployments.errors import UnknownModelError
from lockstep.deployments.http import read_body
from lockstep.deployments.openai.chat import Chat
from lockstep.deployments.openai.completions import Completion
from lockstep.deployments.openai.schema import ChatBody, CompletionBody
from lockstep.deployments.openai.tokens import DetokenizeBody, EncodeBody, TokenizeBody
from lockstep.deployments.served_model import ServedModel


def openai_routes(models: list[ServedModel]) -> list[Route]:
    by_name = {model.name: model for model in models}

    def find(name: str | None) -> ServedModel:
        if name and name not in by_name:
            raise UnknownModelError(name, list(by_name))
        return by_name[name] if name else models[0]

    async def completions(request: Request) -> Response:
        body = await read_body(request, CompletionBody)
        return await (await Completion.prepare(find(body.model), body)).respond()

    async def chat(request: Request) -> Response:
        body = await read_body(request, ChatBody)
        return await (await Chat.prepare(find(body.model), body)).respond()

    async def with_tokens(
        schema: type[TokenizeBody | DetokenizeBody | EncodeBody], request: Request
    ) -> Response:
        body = cast(TokenizeBody | DetokenizeBody | EncodeBody, await read_body(request, schema))
        return JSONResponse(await body.answer(find(body.model)))

    async def list_models(request: Request) -> Response:
        return JSONResponse({"object": "list", "data": list(map(_card, models))})

    async def get_model(request: Request) -> Response:
        return JSONResponse(_card(find(request.path_params["name"])))

    return [
        Route("/v1/completions", completions, methods=["POST"]),
        Route("/v1/chat/completions", chat, methods=["POST"]),
        Route("/tokenize", partial(with_tokens, TokenizeBody), methods=["POST"]),
        Route("/detokenize", partial(with_tokens, DetokenizeBody), methods=["POST"]),
        Route("/v1/encode", partial(with_tokens, EncodeBody), methods=["POST"]),
        Route("/v1/models", list_models),
        Route("/v1/models/{name:path}", get_model),
    ]


def _card(model: ServedModel) -> dict[str, Any]:
    return {
        "id": model.name,
        "object": "model",
        "created": model.created,
        "owned_by": "lockstep",
        "max_model_len": model.limits.max_model_len if model.is_ready else None,
    }
