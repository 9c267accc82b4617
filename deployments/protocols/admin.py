"""The routes by which a trainer reads and changes a running model. The names are vLLM's."""

from collections.abc import Awaitable, Callable
from typing import Any, Literal

from pydantic import Field
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from lockstep.deployments.frontend.catalog import Catalog
from lockstep.deployments.frontend.changes import ModelChanges
from lockstep.deployments.frontend.errors import NotFoundError, naming_the_field
from lockstep.deployments.http.access import caller_of
from lockstep.deployments.http.bodies import read_body
from lockstep.deployments.protocols.body import Body, Json
from lockstep.deployments.routing.router import Router
from lockstep.engine.config import AdapterName, Location
from lockstep.engine.errors import RequestError
from lockstep.engine.request import MAX_TOP_LOGPROBS
from lockstep.engine.runtime_state import PauseMode
from lockstep.engine.weight_transfer import InitInfo, UpdateInfo

_Switch = Literal["enable_lora", "enable_weight_updates"]


class ChangeBody(Body):
    model: str | None = None  # needed only if several could be meant


class UnloadAdapterBody(ChangeBody):
    lora_name: AdapterName


class LoadAdapterBody(UnloadAdapterBody):
    lora_path: Location
    load_inplace: bool = False


class DiskUpdateBody(ChangeBody):
    model_path: Location
    abort_all_requests: bool = Field(False, description="only false: use /pause?mode=abort")


class InitTransferBody(ChangeBody):
    init_info: InitInfo


class UpdateWeightsBody(ChangeBody):
    update_info: UpdateInfo


class PauseBody(ChangeBody):
    mode: PauseMode = "wait"


def admin_routes(catalog: Catalog) -> list[Route]:
    def changeable(request: Request, switch: _Switch, name: str | None = None) -> Router:
        """The model that is named, or else the only one that has the `switch` on."""
        caller, name = caller_of(request), name or request.query_params.get("model")
        routers = [caller.router(name)] if name else caller.routers
        if not (able := [each for each in routers if getattr(each.config, switch)]):
            raise NotFoundError(f"{request.url.path} needs --{switch.replace('_', '-')}")
        if len(able) > 1:
            names = " or ".join(each.config.name for each in able)
            raise RequestError(f"model must say which is meant: {names}", "model")
        return caller.router(able[0].config.name)  # a key for one adapter may not change its base

    async def weights(request: Request, name: str | None = None) -> ModelChanges:
        return await ModelChanges.of(changeable(request, "enable_weight_updates", name))

    async def load_lora_adapter(request: Request) -> Json:
        body = await read_body(request, LoadAdapterBody)
        router, name = changeable(request, "enable_lora", body.model), body.lora_name
        if name in catalog.by_name or catalog.with_adapters.get(name, router) is not router:
            raise RequestError(f"the name {name} is another model's", "lora_name")
        changes = await ModelChanges.of(router)
        return {
            "lora_name": name,
            "digest": await changes.load_adapter(name, body.lora_path, body.load_inplace),
        }

    async def unload_lora_adapter(request: Request) -> Json:
        body = await read_body(request, UnloadAdapterBody)
        name = body.model or (body.lora_name if body.lora_name in catalog.with_adapters else None)
        changes = await ModelChanges.of(changeable(request, "enable_lora", name))
        await changes.unload_adapter(body.lora_name)
        return {"lora_name": body.lora_name}

    async def update_weights_from_disk(request: Request) -> Json:
        body = await read_body(request, DiskUpdateBody)
        if body.abort_all_requests:
            raise RequestError("to abort replies, call /pause?mode=abort", "abort_all_requests")
        return {
            "weight_version": await (await weights(request, body.model)).load_weights(
                body.model_path
            )
        }

    async def pause(request: Request) -> Json:
        has_body = request.headers.get("content-length", "0") != "0"
        given = (
            (await read_body(request, PauseBody)).model_dump(exclude_unset=True) if has_body else {}
        )
        with naming_the_field():
            asked = PauseBody.model_validate(given | dict(request.query_params))
        await (await weights(request, asked.model)).pause(asked.mode)
        return {"status": "paused"}

    async def resume(request: Request) -> Json:
        await (await weights(request)).resume()
        return {"status": "resumed"}

    async def reset_prefix_cache(request: Request) -> Json:
        await (await weights(request)).reset_prefix_cache()
        return {}

    async def init_weight_transfer_engine(request: Request) -> Json:
        body = await read_body(request, InitTransferBody)
        await (await weights(request, body.model)).join_trainer(body.init_info)
        return {}

    async def start_weight_update(request: Request) -> Json:
        await (await weights(request)).start_receiving()
        return {}

    async def update_weights(request: Request) -> Json:
        body = await read_body(request, UpdateWeightsBody)
        await (await weights(request, body.model)).receive(body.update_info)
        return {}

    async def finish_weight_update(request: Request) -> Json:
        return {"weight_version": await (await weights(request)).finish_receiving()}

    def described(request: Request) -> Router:
        """The model that is named, or else the first that a trainer could change."""
        caller, name = caller_of(request), request.query_params.get("model")
        trained = (each for each in caller.routers if each.config.changes_at_run_time and not name)
        return next(trained, None) or caller.router(name)

    async def is_paused(request: Request) -> Response:
        return JSONResponse({"is_paused": described(request).replicas.serving.pause is not None})

    async def get_world_size(request: Request) -> Response:
        links = await described(request).changeable_groups()
        return JSONResponse({"world_size": sum(len(link.info.ranks) for link in links)})

    async def server_info(request: Request) -> Response:
        return JSONResponse(await _server_info(described(request)))

    on_weights = (
        *(update_weights_from_disk, pause, resume, reset_prefix_cache),
        *(init_weight_transfer_engine, start_weight_update, update_weights, finish_weight_update),
    )
    return [
        *(_admin_route("/v1/", each) for each in (load_lora_adapter, unload_lora_adapter)),
        *(_admin_route("/", each) for each in on_weights),
        *(Route(f"/{each.__name__}", each) for each in (is_paused, get_world_size, server_info)),
    ]


def _admin_route(prefix: str, change: Callable[[Request], Awaitable[Json]]) -> Route:
    async def answer(request: Request) -> Response:
        caller_of(request).request_context.rights.require_admin(request.url.path)
        return JSONResponse({"success": True} | await change(request))

    return Route(prefix + change.__name__, answer, methods=["POST"], name=change.__name__)


async def _server_info(router: Router) -> dict[str, Any]:
    """What TRL reads, where vLLM has it. It names no path."""
    links, config = await router.ready_groups(), router.config
    group, limits = links[0].info, links[0].info.limits
    lora = {"max_lora_rank": limits.max_lora_rank, "max_loras": limits.adapter_slots}
    backend = "nccl" if group.config["device"] == "cuda" else "gloo"
    return {
        "weight_version": router.replicas.serving.weight_version,
        "vllm_config": {
            "model_config": {
                "served_model_name": config.name,
                "dtype": f"torch.{group.dtype}",
                "max_model_len": router.max_model_len,
                "max_logprobs": MAX_TOP_LOGPROBS,
                "logprobs_mode": limits.logprobs_mode,
                "return_sampling_mask": False,
            },
            "lora_config": lora if config.enable_lora else None,
            "weight_transfer_config": {"backend": backend}
            if config.enable_weight_updates
            else None,
            "parallel_config": {
                **config.layout,
                "data_parallel_size": 1,  # in vLLM, engines that a change does not all reach
            },
        },
    }
