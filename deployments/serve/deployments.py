"""The Serve applications: one for the gateways, and one for each model."""

import time
from hashlib import blake2b
from typing import Any

import ray
from ray import serve
from ray.serve.schema import LoggingConfig

from lockstep.cluster.ray_internals import HEAD_NODE, with_version
from lockstep.cluster.replica.placement import group_bundles, group_strategy
from lockstep.deployments.config import ModelConfig, ServerConfig
from lockstep.deployments.serve.autoscaling import autoscaling_config
from lockstep.deployments.serve.gateway import Gateway
from lockstep.deployments.serve.replica import Replica
from lockstep.deployments.serve.state import (
    GATEWAY_DEPLOYMENT,
    MODEL_DEPLOYMENT,
)
from lockstep.engine.core.fingerprint import build_id
from lockstep.engine.devices.discovery import with_device

QUIET = LoggingConfig(log_level="CRITICAL", enable_access_log=False)

_MAX_OPEN_CALLS = 10_000
FOR_GATEWAYS = {"routing", "max_queued_requests", "queue_timeout"}
_FOR_SERVE = {
    *("replicas", "min_replicas", "max_replicas", "scale_up_delay", "scale_down_delay"),
    *("span_nodes", "drain_timeout"),
}


def on_this_cluster(config: ModelConfig) -> ModelConfig:
    """Settle `device: auto`. GPUs that are asked for by name may be yet to join."""
    has_gpus = config.device == "cuda" or "GPU" in ray.cluster_resources()
    return with_device(config, ranks=1, gpus=int(has_gpus))


def gateway_application(
    config: ServerConfig, port_lender: str | None = None, has_failed: bool = False
) -> serve.Application:
    """Serve retries a deployment that `has_failed` only if something in it differs."""
    options = gateway_options(config)
    if port_lender:  # no proxy needs time to learn that a gateway is stopping
        options["graceful_shutdown_wait_loop_s"] = 0.1
    difference = str(time.time()) if has_failed else ""
    return bind(gateway_deployment(**options), difference, port_lender)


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
    settings = config.model_dump_json(exclude=FOR_GATEWAYS | _FOR_SERVE)
    return bind(deployment, settings, config)


def gateway_deployment(**options: Any) -> serve.Deployment:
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


def gateway_options(config: ServerConfig) -> dict[str, Any]:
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


def bind(deployment: Any, settings: str, *arguments: Any) -> serve.Application:
    version = blake2b((build_id() + settings).encode(), digest_size=8).hexdigest()
    return with_version(deployment, version).bind(*arguments)
