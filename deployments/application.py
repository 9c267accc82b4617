"""Builds the Serve application and deploys it."""

import re

from ray import serve
from ray.serve.config import HTTPOptions
from ray.serve.schema import LoggingConfig

from lockstep.cluster.placement import group_bundles, group_strategy
from lockstep.deployments.config import HttpConfig, ModelConfig
from lockstep.deployments.gateway import Gateway
from lockstep.deployments.replica import Replica
from lockstep.engine.errors import StartupError

_APPLICATION = "lockstep"
_MAX_OPEN_REQUESTS = 10_000
_QUIET = LoggingConfig(log_level="CRITICAL", enable_access_log=False)


def build_application(models: list[ModelConfig]) -> serve.Application:
    replicas = [
        serve.deployment(
            Replica,
            name="replica-" + re.sub(r"[^\w.-]", "-", model.name),
            num_replicas=model.replicas,
            ray_actor_options={"num_cpus": 0},
            placement_group_bundles=group_bundles(model),
            placement_group_strategy=group_strategy(model, model.replicas),
            max_constructor_retry_count=1,
            health_check_period_s=2,
        ).bind(model)
        for model in models
    ]
    gateway = serve.deployment(
        serve.ingress()(Gateway),
        name="gateway",
        ray_actor_options={"num_cpus": 0},
        max_ongoing_requests=_MAX_OPEN_REQUESTS,
    )
    application: serve.Application = gateway.bind(models, replicas)
    return application


def deploy(models: list[ModelConfig], http: HttpConfig) -> None:
    """Returns once every replica group has loaded."""
    serve.start(http_options=HTTPOptions(host=http.host, port=http.port), logging_config=_QUIET)
    try:
        serve.run(build_application(models), name=_APPLICATION, logging_config=_QUIET)
    except RuntimeError as error:
        statuses = serve.status().applications[_APPLICATION].deployments.values()
        reports = "\n".join(status.message for status in statuses)
        # Serve reports a replica's failure only as the text of its traceback.
        if refusal := re.search(r"\.StartupError: (.+)", reports):
            raise StartupError(refusal[1]) from error
        raise StartupError(f"the model failed to start:\n{reports}") from error
