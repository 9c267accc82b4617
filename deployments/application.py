"""The Serve config that `lockstep serve-config` writes, and the two import paths that it names."""

from typing import Any

from pydantic import ValidationError
from ray import serve

from lockstep.deployments.config import ModelConfig, ServerConfig
from lockstep.deployments.serve.deployments import (
    FOR_GATEWAYS,
    gateway_application,
    gateway_options,
    model_application,
    on_this_cluster,
)
from lockstep.deployments.serve.pinning import pin_revision
from lockstep.deployments.serve.state import (
    GATEWAY_APPLICATION,
    GATEWAY_DEPLOYMENT,
    MODEL_DEPLOYMENT,
    PREFILL_DEPLOYMENT,
    SPREAD_GATEWAY_DEPLOYMENT,
)
from lockstep.engine.errors import StartupError, first_problem


def gateway(args: dict[str, Any]) -> serve.Application:
    """The gateways' application. With the arg `spread`, it has a second deployment, on workers.

    Settings come as each deployment's `user_config`, which changes with no restart.
    """
    if args.keys() - {"spread"}:
        raise StartupError("the gateway's only arg is spread: its settings go in its user_config")
    names = [GATEWAY_DEPLOYMENT, *([SPREAD_GATEWAY_DEPLOYMENT] if args.get("spread") else [])]
    return gateway_application({name: {} for name in names})


def model(args: dict[str, Any]) -> serve.Application:
    """One model's application, from its stored settings."""
    try:
        config = ModelConfig.from_stored(args)
    except ValidationError as error:
        raise StartupError(": ".join(filter(None, first_problem(error)))) from None
    return model_application(on_this_cluster(pin_revision(config)))


def serve_config(config: ServerConfig) -> dict[str, Any]:
    """What `serve deploy` takes, and a RayService's `serveConfigV2`."""
    deployments = gateway_options(config)
    gateways = {
        "name": GATEWAY_APPLICATION,
        "route_prefix": "/",  # used only by a Serve that was already running with proxies
        "import_path": f"{__name__}:gateway",
        "args": {"spread": True} if SPREAD_GATEWAY_DEPLOYMENT in deployments else {},
        "deployments": [{"name": name, **options} for name, options in deployments.items()],
    }
    return {
        "proxy_location": "Disabled",
        "logging_config": {"enable_access_log": False},
        "applications": [gateways, *map(_model_entry, config.models)],
    }


def _model_entry(config: ModelConfig) -> dict[str, Any]:
    """A model's application. Serve replaces its groups when `args` change, so those hold little."""
    elsewhere = FOR_GATEWAYS | {"replicas"}
    count = {} if config.max_replicas else {"num_replicas": config.fewest_replicas}
    args, deployments = config.stored(exclude=elsewhere), [{"name": MODEL_DEPLOYMENT, **count}]
    if config.prefill_replicas and not config.prefill_max_replicas:
        args["prefill_replicas"] = 1
        deployments.append({"name": PREFILL_DEPLOYMENT, "num_replicas": config.prefill_replicas})
    return {
        "name": config.application_name,
        "route_prefix": None,
        "import_path": f"{__name__}:model",
        "args": args,
        "deployments": deployments,
    }
