"""GET /openapi.json: every HTTP route, with the schema that its body is checked against."""

from functools import cache
from importlib.metadata import version
from operator import attrgetter
from typing import Any, NamedTuple

from pydantic import BaseModel
from pydantic.json_schema import models_json_schema
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from lockstep.deployments.http.access import OPEN_PATHS
from lockstep.deployments.protocols import admin
from lockstep.deployments.protocols.anthropic.schema import CountBody, MessagesBody
from lockstep.deployments.protocols.openai.schema import ChatBody, CompletionBody
from lockstep.deployments.protocols.openai.tokens import DetokenizeBody, EncodeBody, TokenizeBody
from lockstep.deployments.protocols.openai.verify import VerifyBody
from lockstep.deployments.protocols.pooling import EmbeddingsBody, RerankBody, ScoreBody
from lockstep.deployments.protocols.responses.schema import ResponsesBody
from lockstep.deployments.protocols.triton.infer import InferHeader
from lockstep.deployments.protocols.triton.inputs import Inputs
from lockstep.deployments.protocols.triton.repository import MODELS
from lockstep.deployments.protocols.yuan import YuanBody

Json = dict[str, Any]

_JSON, _EVENTS, _BINARY = "application/json", "text/event-stream", "application/octet-stream"


class _Operation(NamedTuple):
    summary: str
    body: type[BaseModel] | None = None
    answers: tuple[str, ...] = (_JSON,)


class OpenAIProblem(BaseModel):
    message: str
    type: str
    param: str | None
    code: str | None


class OpenAIError(BaseModel):
    error: OpenAIProblem


class AnthropicProblem(BaseModel):
    type: str
    message: str


class AnthropicError(BaseModel):
    type: str
    error: AnthropicProblem


class TritonError(BaseModel):
    error: str


_TRITON_MODEL = "/v2/models/{name}"
_OPERATIONS = {
    "/v1/completions": _Operation("Continue prompts", CompletionBody, (_JSON, _EVENTS)),
    "/v1/chat/completions": _Operation("Answer a conversation", ChatBody, (_JSON, _EVENTS)),
    "/v1/responses": _Operation("Answer a conversation", ResponsesBody, (_JSON, _EVENTS)),
    "/v1/responses/{id}": _Operation("Get or delete a stored response"),
    "/v1/messages": _Operation("Answer a conversation", MessagesBody, (_JSON, _EVENTS)),
    "/v1/messages/count_tokens": _Operation("Count a conversation's tokens", CountBody),
    "/v1/embeddings": _Operation("Embed texts", EmbeddingsBody),
    **dict.fromkeys(
        ["/rerank", "/v1/rerank", "/v2/rerank"],
        _Operation("Rank documents for a query", RerankBody),
    ),
    **dict.fromkeys(["/score", "/v1/score"], _Operation("Score pairs of texts", ScoreBody)),
    "/v1/verify": _Operation("Whether these tokens are a request's reply", VerifyBody),
    "/v1/load_lora_adapter": _Operation("Serve an adapter", admin.LoadAdapterBody),
    "/v1/unload_lora_adapter": _Operation("Stop serving an adapter", admin.UnloadAdapterBody),
    "/update_weights_from_disk": _Operation("Load new weights", admin.DiskUpdateBody),
    "/init_weight_transfer_engine": _Operation("Connect to a trainer", admin.InitTransferBody),
    "/start_weight_update": _Operation("Begin to take a trainer's weights"),
    "/update_weights": _Operation("Receive a trainer's broadcasts", admin.UpdateWeightsBody),
    "/finish_weight_update": _Operation("Serve the weights that were received"),
    "/pause": _Operation("Hold new requests"),
    "/resume": _Operation("End a pause"),
    "/is_paused": _Operation("Whether the model is paused"),
    "/reset_prefix_cache": _Operation("Empty the prefix cache"),
    "/get_world_size": _Operation("Count the ranks of all replicas"),
    "/server_info": _Operation("The settings that a trainer needs to know"),
    "/tokenizer_info": _Operation("A model's special tokens and chat template"),
    "/v1/models": _Operation("List the models"),
    "/v1/models/{name}": _Operation("Describe a model"),
    "/tokenize": _Operation("Turn a prompt or messages into token ids", TokenizeBody),
    "/detokenize": _Operation("Turn token ids into text", DetokenizeBody),
    "/v1/encode": _Operation("Turn texts into token ids", EncodeBody),
    "/v2": _Operation("Describe the server"),
    "/v2/health/live": _Operation("Whether the gateway is up", answers=()),
    "/v2/health/ready": _Operation("Whether the default model can answer", answers=()),
    "/v2/repository/index": _Operation("List Triton's models"),
    _TRITON_MODEL: _Operation("Describe a model's tensors"),
    f"{_TRITON_MODEL}/ready": _Operation("Whether the model can answer", answers=()),
    f"{_TRITON_MODEL}/config": _Operation("Describe a model's configuration"),
    f"{_TRITON_MODEL}/infer": _Operation("Run a model on tensors", InferHeader, (_JSON, _BINARY)),
    f"{_TRITON_MODEL}/generate": _Operation("Continue a text", Inputs),
    f"{_TRITON_MODEL}/generate_stream": _Operation("Continue a text", Inputs, (_EVENTS,)),
    "/yuan": _Operation("Answer questions; most failures also come under 200", YuanBody),
    "/health": _Operation("Whether every model can answer"),
    "/ping": _Operation("The same as /health"),
    "/load": _Operation("Count the requests that are running or waiting"),
    "/version": _Operation("Lockstep's version"),
    "/ready": _Operation("Whether a replica of each model is running"),
    "/cluster": _Operation("Describe the models and their replicas"),
    "/metrics": _Operation("Prometheus metrics", answers=("text/plain",)),
    "/openapi.json": _Operation("This document"),
}


def openapi_routes() -> list[Route]:
    async def openapi(request: Request) -> Response:
        return JSONResponse(_document(request.app.routes))

    return [Route("/openapi.json", openapi)]


def _document(routes: list[Route]) -> Json:
    paths: dict[str, Json] = {}
    for route in filter(attrgetter("include_in_schema"), routes):
        for method in (route.methods or set()) - {"HEAD"}:
            paths.setdefault(route.path_format, {})[method.lower()] = _describe(route)
    return {
        "openapi": "3.1.0",
        "info": {"title": "Lockstep", "version": version("lockstep-serve")},
        "paths": paths,
        "components": {
            "schemas": _schemas(),
            "securitySchemes": {"key": {"type": "http", "scheme": "bearer"}},
        },
    }


def _describe(route: Route) -> Json:
    path = route.path_format
    operation = _OPERATIONS.get(path.replace("/versions/{version}", ""), _Operation(route.name))
    is_triton = path.startswith("/v2") and path != "/v2/rerank"
    choices = {"name": {"enum": list(MODELS)}, "version": {"enum": ["1"]}} if is_triton else {}
    other = AnthropicError if path.startswith("/v1/messages") else OpenAIError
    error = _content(TritonError if is_triton else other)
    described: Json = {
        "summary": operation.summary,
        "parameters": [
            {
                "name": name,
                "in": "path",
                "required": True,
                "schema": {"type": "string"} | choices.get(name, {}),
            }
            for name in route.param_convertors
        ],
        "security": [] if path in OPEN_PATHS else [{"key": []}, {}],
        "responses": {
            "200": {"description": "Success", "content": {kind: {} for kind in operation.answers}},
            "default": {"description": "Failure"} | (error if operation.answers else {}),
        },
    }
    if operation.body:
        described["requestBody"] = {"required": True} | _content(operation.body)
    return described


def _content(schema: type[BaseModel]) -> Json:
    return {"content": {_JSON: {"schema": {"$ref": f"#/components/schemas/{schema.__name__}"}}}}


@cache
def _schemas() -> Any:
    bodies = [operation.body for operation in _OPERATIONS.values() if operation.body]
    bodies += [OpenAIError, AnthropicError, TritonError]
    _, schemas = models_json_schema(
        [(schema, "validation") for schema in bodies],
        ref_template="#/components/schemas/{model}",
    )
    return schemas["$defs"]
