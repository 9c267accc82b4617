"""What Serve is running of ours, and why any of it has not started. Calls block on the head."""

import re
from typing import Any

from pydantic import BaseModel, ValidationError
from ray.serve.schema import ApplicationDetails, ApplicationStatus

from lockstep.cluster.ray_internals import kv_delete, kv_get, kv_put, serve_details
from lockstep.deployments.config import ServerConfig
from lockstep.engine.errors import StartupError

GATEWAY_APPLICATION = "lockstep"
GATEWAY_DEPLOYMENT = "gateway"
SPREAD_GATEWAY_DEPLOYMENT = "gateway-spread"
MODEL_DEPLOYMENT = "groups"
PREFILL_DEPLOYMENT = "prefill"

Applications = dict[str, ApplicationDetails]


class FailedStart(BaseModel, frozen=True):
    """A replica's report, while it goes on trying. Unless it `is_final`, the next try may work."""

    replica_id: str
    cause: str
    is_final: bool


def applications() -> Applications:
    details = serve_details()
    return details.applications if details else {}


def is_ours(application: ApplicationDetails) -> bool:
    """Whether it is Lockstep's, by its import path or else its shape: a name proves nothing."""
    if source := application.deployed_app_config:
        return source.import_path.startswith("lockstep.")
    if application.name == GATEWAY_APPLICATION:
        return application.deployments.keys() <= {GATEWAY_DEPLOYMENT, SPREAD_GATEWAY_DEPLOYMENT}
    return (
        application.name.startswith(f"{GATEWAY_APPLICATION}-")
        and application.route_prefix is None
        and application.deployments.keys() <= {MODEL_DEPLOYMENT, PREFILL_DEPLOYMENT}
    )


def stored_settings(found: Applications) -> dict[str, Any]:
    """The settings that the gateways were last given, as they were stored."""
    gateways = found.get(GATEWAY_APPLICATION)
    if not gateways or gateways.status == ApplicationStatus.DELETING:
        return {}
    # Those of a Serve config are known even before its application is built.
    schemas = list(gateways.deployed_app_config.deployments) if gateways.deployed_app_config else []
    schemas += [each.deployment_config for each in gateways.deployments.values()]
    return next((each.user_config for each in schemas if isinstance(each.user_config, dict)), {})


def running_config(found: Applications) -> ServerConfig | None:
    """The running server's settings. None if there are none that this release can read."""
    try:
        return ServerConfig.model_validate(stored_settings(found))
    except (ValidationError, StartupError):
        return None


def replica_ids(application: ApplicationDetails, state: str) -> set[str]:
    replicas = (replica for each in application.deployments.values() for replica in each.replicas)
    return {replica.replica_id for replica in replicas if replica.state == state}


def failure_to_start(application: ApplicationDetails) -> str | None:
    """A lasting cause, if any. Our replicas report theirs; Serve gives others in a traceback."""
    starting = replica_ids(application, "STARTING")
    report = reported_failure(application.name) if starting else None
    if report and report.is_final and report.replica_id in starting:
        return report.cause
    messages = [application.message, *(each.message for each in application.deployments.values())]
    if refusal := re.search(r"\.StartupError: (.+)", "\n".join(messages)):
        return refusal[1]
    if application.status == ApplicationStatus.DEPLOY_FAILED:
        return "\n".join(messages).strip()
    return None


def report_failure(application: str, failure: FailedStart) -> None:
    kv_put(_report_key(application), failure.model_dump_json().encode())


def reported_failure(application: str) -> FailedStart | None:
    stored = kv_get(_report_key(application))
    return FailedStart.model_validate_json(stored) if stored else None


def clear_failure(application: str) -> None:
    """Forgets the report, so that a replica that is backing off tries again at once."""
    kv_delete(_report_key(application))


def _report_key(application: str) -> str:
    return f"failed-start/{application}"
