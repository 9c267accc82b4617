"""Brings the connected Ray cluster to a configuration, and waits until it serves it."""

import logging
import time

from ray import serve
from ray.serve.config import HTTPOptions
from ray.serve.schema import ApplicationStatus

from lockstep.cluster.placement import shortage
from lockstep.deployments.application import (
    GATEWAY_APPLICATION,
    QUIET,
    gateway_application,
    model_application,
)
from lockstep.deployments.config import ModelConfig, ServerConfig
from lockstep.deployments.keys import KEY_VARIABLE
from lockstep.deployments.routing.diagnosis import failure_to_start
from lockstep.engine.errors import StartupError

logger = logging.getLogger(__name__)

_POLL_S = 0.2
_REPORT_S = 60


def roll_out(
    config: ServerConfig, wait_for_nodes_s: float = 0, port_lender: str | None = None
) -> None:
    """Models that are unchanged keep serving, and those that are left out are removed."""
    deadline = time.monotonic() + wait_for_nodes_s
    for lack in _shortages(config.models, deadline):
        logger.info("Waiting for nodes: %s", lack)

    if port_lender:
        serve.start(proxy_location="Disabled", logging_config=QUIET)
    else:
        _listen(config.host, config.port)
    _require_keys_kept(config)
    targets = [serve.RunTarget(gateway_application(config, port_lender), GATEWAY_APPLICATION)]
    targets += [
        serve.RunTarget(model_application(model), model.application_name, route_prefix=None)
        for model in config.models
    ]
    serve.run_many(targets, wait_for_applications_running=False)
    names = [target.name for target in targets]
    for name in serve.status().applications.keys() - names:
        if name.startswith(f"{GATEWAY_APPLICATION}-"):
            logger.info("Removing %s", name)
            serve.delete(name, _blocking=False)

    next_report = time.monotonic() + _REPORT_S
    while True:
        for name in names:
            if failure := failure_to_start(name):
                raise StartupError(failure)
        statuses = serve.status().applications
        late = [name for name in names if statuses[name].status != ApplicationStatus.RUNNING]
        if not late:
            return
        if time.monotonic() > next_report:
            next_report += _REPORT_S
            for name in late:  # Serve says here if other work holds the nodes
                reports = (each.message for each in statuses[name].deployments.values())
                logger.info("Still waiting for %s. %s", name, " ".join(reports))
        _shortages(config.models, deadline)
        time.sleep(_POLL_S)


def _listen(host: str, port: int) -> None:
    """A Serve that is already running keeps its address, and only logs that it does."""
    serve.start(http_options=HTTPOptions(host=host, port=port), logging_config=QUIET)
    client = serve.context._get_global_client()
    if client and (actual := client.http_config) and (actual.host, actual.port) != (host, port):
        raise StartupError(
            f"Serve already listens on {actual.host}:{actual.port} in this cluster: "
            "use that host and port, or first run `serve shutdown`"
        )


def _require_keys_kept(config: ServerConfig) -> None:
    """Keys often come from a variable, and a shell that lacks it must not open the server."""
    client = serve.context._get_global_client()
    if "api_key_sha256" in config.model_fields_set or not client:
        return
    running = client.get_serve_details()["applications"].get(GATEWAY_APPLICATION, {})
    for gateway in running.get("deployments", {}).values():
        if (gateway["deployment_config"].get("user_config") or {}).get("api_key_sha256"):
            raise StartupError(
                f"the running server has API keys: set ${KEY_VARIABLE} again, "
                "or remove them with `api_key_sha256: []` in the file"
            )


def _shortages(models: list[ModelConfig], deadline: float) -> list[str]:
    lacks = shortage([model.groups(max(1, model.fewest_replicas)) for model in models])
    if lacks and time.monotonic() >= deadline:
        raise StartupError(f"{lacks[0]}. If nodes are on their way, use --wait-for-nodes")
    return lacks
