"""The Serve config that `lockstep serve-config` writes, and the two import paths that it names."""

from typing import Any

from pydantic import ValidationError
from ray import serve

from lockstep.deployments.config import ModelConfig, ServerConfig
from lockstep.deployments.serve.deployments import (
    FOR_GATEWAYS,
    bind,
    gateway_deployment,
    gateway_options,
    model_application,
    on_this_cluster,
)
from lockstep.deployments.serve.pinning import pin_revision
from lockstep.deployments.serve.state import (
    GATEWAY_APPLICATION,
    GATEWAY_DEPLOYMENT,
    MODEL_DEPLOYMENT,
)
from lockstep.engine.errors import StartupError, first_problem


def gateway(args: dict[str, Any]) -> serve.Application:
    """Its settings come as the deployment's `user_config`, which changes with no restart."""
    if args:
        raise StartupError("the gateway takes no args: its settings go in its user_config")
    return bind(gateway_deployment(), "")


def model(args: dict[str, Any]) -> serve.Application:
    try:
        config = ModelConfig.from_stored(args)
    except ValidationError as error:
        raise StartupError(": ".join(filter(None, first_problem(error)))) from None
    return model_application(on_this_cluster(pin_revision(config)))


def serve_config(config: ServerConfig) -> dict[str, Any]:
    """What `serve deploy` takes, and a RayService's `serveConfigV2`."""
    gateways = {
        "name": GATEWAY_APPLICATION,
        "route_prefix": "/",
        "import_path": f"{__name__}:gateway",
        "deployments": [{"name": GATEWAY_DEPLOYMENT, **gateway_options(config)}],
    }
    return {
        "http_options": {"host": config.host, "port": config.port},
        "logging_config": {"enable_access_log": False},
        "applications": [gateways, *map(_model_entry, config.models)],
    }


def _model_entry(config: ModelConfig) -> dict[str, Any]:
    """Serve replaces the groups whenever `args` change, so those hold no more than they must."""
    elsewhere = FOR_GATEWAYS | {"replicas"}
    count = {} if config.max_replicas else {"num_replicas": config.fewest_replicas}
    return {
        "name": config.application_name,
        "route_prefix": None,
        "import_path": f"{__name__}:model",
        "args": config.stored(exclude=elsewhere),
        "deployments": [{"name": MODEL_DEPLOYMENT, **count}],
    }
