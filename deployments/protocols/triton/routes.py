"""Triton's HTTP routes. Its fixed model names reach the default model."""

from collections.abc import Awaitable, Callable
from functools import partial

from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from lockstep.deployments.frontend.catalog import Catalog
from lockstep.deployments.http.access import caller_of
from lockstep.deployments.protocols.triton import repository
from lockstep.deployments.protocols.triton.generate import generate
from lockstep.deployments.protocols.triton.infer import infer
from lockstep.deployments.protocols.triton.text_model import ENSEMBLE
from lockstep.engine.errors import RequestError

Handler = Callable[[Request], Awaitable[Response]]


def triton_routes(catalog: Catalog) -> list[Route]:
    async def live(request: Request) -> Response:
        return Response()

    async def ready(request: Request) -> Response:
        if request.path_params:
            repository.find_model(*_name_and_version(request))
        return Response(status_code=200 if catalog.router().is_healthy else 400)

    async def about_server(request: Request) -> Response:
        return JSONResponse(repository.SERVER_METADATA)

    async def index(request: Request) -> Response:
        return JSONResponse(repository.repository_index(catalog.router().is_healthy))

    async def metadata(request: Request) -> Response:
        return JSONResponse(repository.model_metadata(*_name_and_version(request)))

    async def config(request: Request) -> Response:
        return JSONResponse(repository.model_config(*_name_and_version(request)))

    async def run_tensors(request: Request) -> Response:
        name, version = _name_and_version(request)
        model = repository.find_model(name, version)
        return await infer(request, await caller_of(request).model(), name, model)

    async def run_text(as_events: bool, request: Request) -> Response:
        name, version = _name_and_version(request)
        if repository.find_model(name, version) is not ENSEMBLE:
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


def _name_and_version(request: Request) -> tuple[str, str]:
    return request.path_params["name"], request.path_params.get("version", "")
