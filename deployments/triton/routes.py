"""Triton's routes. Its fixed model names reach the default model."""

from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from lockstep.deployments.access import caller_of
from lockstep.deployments.catalog import Catalog
from lockstep.deployments.errors import UnknownModelError
from lockstep.deployments.triton.generate import generate
from lockstep.deployments.triton.infer import infer
from lockstep.deployments.triton.models import ENSEMBLE, MAX_BATCH, MODELS, Declared, TritonModel
from lockstep.engine.errors import RequestError

Handler = Callable[[Request], Awaitable[Response]]


def triton_routes(catalog: Catalog) -> list[Route]:
    def find(request: Request) -> tuple[str, TritonModel]:
        name, version = request.path_params["name"], request.path_params.get("version", "1")
        if name not in MODELS or version != "1":
            raise UnknownModelError(
                name if version == "1" else f"{name}, version {version}", list(MODELS)
            )
        return name, MODELS[name]

    async def live(request: Request) -> Response:
        return Response()

    async def ready(request: Request) -> Response:
        if request.path_params:
            find(request)
        return Response(status_code=200 if catalog.router().is_healthy else 400)

    async def about_server(request: Request) -> Response:
        return JSONResponse(
            {
                "name": "lockstep",
                "version": "2",
                "extensions": ["binary_tensor_data", "model_configuration"],
            }
        )

    async def index(request: Request) -> Response:
        state = "READY" if catalog.router().is_healthy else "UNAVAILABLE"
        return JSONResponse([{"name": name, "version": "1", "state": state} for name in MODELS])

    async def metadata(request: Request) -> Response:
        name, model = find(request)
        tensors = {"inputs": _as_metadata(model.inputs), "outputs": _as_metadata(model.outputs)}
        return JSONResponse({"name": name, "versions": ["1"], "platform": "lockstep", **tensors})

    async def config(request: Request) -> Response:
        name, model = find(request)
        tensors = {"input": _as_config(model.inputs), "output": _as_config(model.outputs)}
        return JSONResponse(
            {
                "name": name,
                "platform": "lockstep",
                "backend": "lockstep",
                "max_batch_size": MAX_BATCH,
                **tensors,
            }
        )

    async def run_tensors(request: Request) -> Response:
        name, model = find(request)
        return await infer(request, await caller_of(request).model(), name, model)

    async def run_text(as_events: bool, request: Request) -> Response:
        name, model = find(request)
        if model is not ENSEMBLE:
            raise RequestError(
                f"{name} generates nothing: use ensemble, or this model's infer route"
            )
        return await generate(request, await caller_of(request).model(), name, as_events)

    for_each_model: list[tuple[str, str, Handler]] = [
        ("GET", "", metadata),
        ("GET", "/ready", ready),
        ("GET", "/config", config),
        ("POST", "/infer", run_tensors),
        ("POST", "/generate", partial(run_text, False)),
        ("POST", "/generate_stream", partial(run_text, True)),
    ]
    return [
        Route("/v2", about_server),
        Route("/v2/health/live", live),
        Route("/v2/health/ready", ready),
        Route("/v2/repository/index", index, methods=["POST"]),
        *(
            Route(f"/v2/models/{{name}}{version}{action}", handler, methods=[method])
            for version in ("", "/versions/{version}")
            for method, action, handler in for_each_model
        ),
    ]


def _as_metadata(tensors: Declared) -> list[dict[str, Any]]:
    return [
        {"name": name, "datatype": kind, "shape": [-1, *shape]}
        for name, (kind, shape) in tensors.items()
    ]


def _as_config(tensors: Declared) -> list[dict[str, Any]]:
    return [
        {"name": name, "data_type": f"TYPE_{kind.replace('BYTES', 'STRING')}", "dims": shape}
        for name, (kind, shape) in tensors.items()
    ]
