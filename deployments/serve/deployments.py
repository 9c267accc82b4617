"""The Serve applications: one for the gateways, and one for each model."""

import time
from collections.abc import Mapping
from hashlib import blake2b
from typing import Any

import ray
from ray import serve
from ray.serve.schema import LoggingConfig

from lockstep.cluster.ray_internals import HEAD_NODE, DeploymentIdentity, head_node_id, with_version
from lockstep.cluster.replica.placement import group_bundles, group_strategy
from lockstep.deployments.config import PREFILL_SETTINGS, ModelConfig, ServerConfig
from lockstep.deployments.serve.autoscaling import autoscaling_config
from lockstep.deployments.serve.gateway import Gateway
from lockstep.deployments.serve.replica import Replica
from lockstep.deployments.serve.state import (
    GATEWAY_DEPLOYMENT,
    MODEL_DEPLOYMENT,
    PREFILL_DEPLOYMENT,
    SPREAD_GATEWAY_DEPLOYMENT,
)
from lockstep.engine.core.fingerprint import build_id
from lockstep.engine.devices.discovery import with_device

QUIET = LoggingConfig(log_level="CRITICAL", enable_access_log=False)

_MAX_OPEN_CALLS = 10_000
FOR_GATEWAYS = {
    *("model_aliases", "routing", "max_queued_requests", "queue_timeout"),
    *("max_images", "allowed_media_domains", "prefill_threshold"),
}
_FOR_SERVE = {
    *("replicas", "min_replicas", "max_replicas", "scale_up_delay", "scale_down_delay"),
    *("span_nodes", "worker_pool", "drain_timeout", *PREFILL_SETTINGS),
}


def on_this_cluster(config: ModelConfig) -> ModelConfig:
    """Settle `device: auto`. GPUs that are asked for by name may be yet to join."""
    has_gpus = config.device == "cuda" or "GPU" in ray.cluster_resources()
    return with_device(config, ranks=1, gpus=int(has_gpus))


def gateway_options(config: ServerConfig) -> dict[str, dict[str, Any]]:
    """The options that follow from the settings, for each deployment of gateways.

    One gateway is always on the head, whose address lasts. The rest are spread over the workers if
    they could be reached there.
    """
    spread = config.gateways - 1 if config.is_wildcard else 0
    counts = {GATEWAY_DEPLOYMENT: config.gateways - spread, SPREAD_GATEWAY_DEPLOYMENT: spread}
    return {
        name: {
            "num_replicas": count,
            "graceful_shutdown_timeout_s": max(each.drain_timeout for each in config.models) + 5,
            "user_config": config.stored(),
        }
        for name, count in counts.items()
        if count
    }


def gateway_application(
    options: Mapping[str, Mapping[str, Any]], has_failed: bool = False
) -> serve.Application:
    """The gateways' application, with a deployment for each entry of `gateway_options`."""
    difference = str(time.time()) if has_failed else ""  # Serve retries only what has changed

    def gateways(name: str, replica: Any, place: dict[str, Any], *others: Any) -> serve.Application:
        deployment = serve.deployment(
            replica,
            name=name,
            ray_actor_options={"num_cpus": 0, **place},
            max_ongoing_requests=_MAX_OPEN_CALLS,
            max_surge_percent=100,  # a new one takes calls before an old one stops taking them
            health_check_period_s=1,
            graceful_shutdown_wait_loop_s=0.1,
            logging_config=QUIET,
            **options[name],
        )
        return with_version(deployment, code_version(difference)).bind(*others)

    spread = []
    if SPREAD_GATEWAY_DEPLOYMENT in options:
        on_workers = {
            "memory": 2**20,  # Ray places an actor that asks for nothing at random
            "label_selector": {"ray.io/node-id": f"!{head_node_id()}"},
            "fallback_strategy": [{"label_selector": {}}],  # there may be no worker
        }
        spread.append(gateways(SPREAD_GATEWAY_DEPLOYMENT, Gateway, on_workers))
    on_head = {"resources": {HEAD_NODE: 0.001}}
    return gateways(GATEWAY_DEPLOYMENT, serve.ingress()(Gateway), on_head, *spread)


def model_application(config: ModelConfig, has_failed: bool = False) -> serve.Application:
    """A model's groups, which change only with Lockstep or with a setting that they read."""
    pool = config.prefill_pool
    prefill = [_groups(PREFILL_DEPLOYMENT, pool, has_failed)] if pool else []
    return _groups(MODEL_DEPLOYMENT, config, has_failed, *prefill)


def _groups(name: str, config: ModelConfig, has_failed: bool, *others: Any) -> serve.Application:
    count: dict[str, Any] = (
        {"autoscaling_config": autoscaling_config(config)}
        if config.max_replicas
        else {"num_replicas": config.fewest_replicas}
    )
    version, bundles, strategy = group_identity(config)
    assert bundles and strategy
    deployment = serve.deployment(
        Replica,
        name=name,
        ray_actor_options={"num_cpus": 0},
        placement_group_bundles=bundles,
        placement_group_strategy=strategy,
        max_constructor_retry_count=3,
        user_config={"restarted_at": time.time()} if has_failed else None,
        health_check_period_s=1,
        health_check_timeout_s=config.watchdog_timeout,
        graceful_shutdown_wait_loop_s=0.1,
        graceful_shutdown_timeout_s=config.drain_timeout + 1,
        logging_config=QUIET,
        **count,
    )
    return with_version(deployment, version).bind(config, name == PREFILL_DEPLOYMENT, *others)


def group_identity(config: ModelConfig) -> DeploymentIdentity:
    groups, settings = config.groups(1), config.model_dump_json(exclude=FOR_GATEWAYS | _FOR_SERVE)
    return DeploymentIdentity(code_version(settings), group_bundles(groups), group_strategy(groups))


def code_version(settings: str = "") -> str:
    """A deployment's version, which changes only with Lockstep's build and `settings`."""
    return blake2b((build_id() + settings).encode(), digest_size=8).hexdigest()
