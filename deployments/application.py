"""The Serve applications: one for the gateways, and one for each model.

`gateway` and `model` are the import paths of the file that `serve_config` writes.
"""

import time
from hashlib import blake2b
from typing import Any

import ray
from pydantic import ValidationError
from ray import serve
from ray.serve.schema import LoggingConfig

from lockstep.cluster.ray_internals import HEAD_NODE, with_version
from lockstep.cluster.replica.placement import group_bundles, group_strategy
from lockstep.deployments.config import ModelConfig, ServerConfig
from lockstep.deployments.serve.autoscaling import autoscaling_config
from lockstep.deployments.serve.gateway import Gateway
from lockstep.deployments.serve.pinning import pin_revision
from lockstep.deployments.serve.replica import Replica
from lockstep.deployments.serve.state import (
    GATEWAY_APPLICATION,
    GATEWAY_DEPLOYMENT,
    MODEL_DEPLOYMENT,
)
from lockstep.engine.core.fingerprint import build_id
from lockstep.engine.devices.discovery import with_device
from lockstep.engine.errors import StartupError, first_problem

QUIET = LoggingConfig(log_level="CRITICAL", enable_access_log=False)

_MAX_OPEN_CALLS = 10_000
_FOR_GATEWAYS = {"routing", "max_queued_requests", "queue_timeout"}
_FOR_SERVE = {
    *("replicas", "min_replicas", "max_replicas", "scale_up_delay", "scale_down_delay"),
    *("span_nodes", "drain_timeout"),
}


def gateway(args: dict[str, Any]) -> serve.Application:
    """Its settings come as the deployment's `user_config`, which changes with no restart."""
    if args:
        raise StartupError("the gateway takes no args: its settings go in its user_config")
    return _bind(_gateway_deployment(), "")


def model(args: dict[str, Any]) -> serve.Application:
    try:
        config = ModelConfig.from_stored(args)
    except ValidationError as error:
        raise StartupError(": ".join(filter(None, first_problem(error)))) from None
    return model_application(on_this_cluster(pin_revision(config)))


def on_this_cluster(config: ModelConfig) -> ModelConfig:
    """Settle `device: auto`. GPUs that are asked for by name may be yet to join."""
    has_gpus = config.device == "cuda" or "GPU" in ray.cluster_resources()
    return with_device(config, ranks=1, gpus=int(has_gpus))


def gateway_application(
    config: ServerConfig, port_lender: str | None = None, has_failed: bool = False
) -> serve.Application:
    """Serve retries a deployment that `has_failed` only if something in it differs."""
    options = _gateway_options(config)
    if port_lender:  # no proxy needs time to learn that a gateway is stopping
        options["graceful_shutdown_wait_loop_s"] = 0.1
    difference = str(time.time()) if has_failed else ""
    return _bind(_gateway_deployment(**options), difference, port_lender)


def model_application(config: ModelConfig, has_failed: bool = False) -> serve.Application:
    """Its groups are replaced only when a setting that they read, or Lockstep, changes."""
    count: dict[str, Any] = (
        {"autoscaling_config": autoscaling_config(config)}
        if config.max_replicas
        else {"num_replicas": config.fewest_replicas}
    )
    deployment = serve.deployment(
        Replica,
        name=MODEL_DEPLOYMENT,
        ray_actor_options={"num_cpus": 0},
        placement_group_bundles=group_bundles(config),
        placement_group_strategy=group_strategy(config, config.span_nodes),
        max_constructor_retry_count=3,
        user_config={"restarted_at": time.time()} if has_failed else None,
        health_check_period_s=1,
        health_check_timeout_s=config.watchdog_timeout,
        graceful_shutdown_wait_loop_s=0.1,
        graceful_shutdown_timeout_s=config.drain_timeout + 1,
        logging_config=QUIET,
        **count,
    )
    settings = config.model_dump_json(exclude=_FOR_GATEWAYS | _FOR_SERVE)
    return _bind(deployment, settings, config)


def serve_config(config: ServerConfig) -> dict[str, Any]:
    """What `serve deploy` takes, and a RayService's `serveConfigV2`."""
    gateways = {
        "name": GATEWAY_APPLICATION,
        "route_prefix": "/",
        "import_path": f"{__name__}:gateway",
        "deployments": [{"name": GATEWAY_DEPLOYMENT, **_gateway_options(config)}],
    }
    return {
        "http_options": {"host": config.host, "port": config.port},
        "logging_config": {"enable_access_log": False},
        "applications": [gateways, *map(_model_entry, config.models)],
    }


def _model_entry(config: ModelConfig) -> dict[str, Any]:
    """Serve replaces the groups whenever `args` change, so those hold no more than they must."""
    elsewhere = _FOR_GATEWAYS | {"replicas"}
    count = {} if config.max_replicas else {"num_replicas": config.fewest_replicas}
    return {
        "name": config.application_name,
        "route_prefix": None,
        "import_path": f"{__name__}:model",
        "args": config.stored(exclude=elsewhere),
        "deployments": [{"name": MODEL_DEPLOYMENT, **count}],
    }


def _gateway_deployment(**options: Any) -> serve.Deployment:
    options.setdefault("ray_actor_options", {"num_cpus": 0})
    deployment: serve.Deployment = serve.deployment(
        serve.ingress()(Gateway),
        name=GATEWAY_DEPLOYMENT,
        max_ongoing_requests=_MAX_OPEN_CALLS,
        max_surge_percent=100,  # a new one takes calls before an old one stops taking them
        logging_config=QUIET,
        **options,
    )
    return deployment


def _gateway_options(config: ServerConfig) -> dict[str, Any]:
    """A lone gateway sits on the head, so that no worker's loss ends a stream. More are spread."""
    on_head = {"resources": {HEAD_NODE: 0.001}}
    spread = {"memory": 2**20}  # Ray places an actor that asks for nothing at random
    place: dict[str, Any] = on_head if config.gateways == 1 else spread
    return {
        "num_replicas": config.gateways,
        "ray_actor_options": {"num_cpus": 0, **place},
        "graceful_shutdown_timeout_s": max(each.drain_timeout for each in config.models) + 5,
        "user_config": config.stored(),
    }


def _bind(deployment: Any, settings: str, *arguments: Any) -> serve.Application:
    version = blake2b((build_id() + settings).encode(), digest_size=8).hexdigest()
    return with_version(deployment, version).bind(*arguments)
