"""Why a model has no group."""

import re
from typing import NamedTuple

from ray import serve
from ray.serve.schema import ApplicationStatus

from lockstep.cluster.placement import shortage
from lockstep.deployments.config import ModelConfig


class Problem(NamedTuple):
    cause: str
    is_final: bool = False  # whether only a new deployment can end it, so that waiting is no use


def failure_to_start(application: str) -> str | None:
    """Blocks on Serve's controller, which reports a failure only as the text of a traceback."""
    if (status := serve.status().applications.get(application)) is None:
        return f"Serve has no application {application}"
    reports = "\n".join([status.message, *(each.message for each in status.deployments.values())])
    if refusal := re.search(r"\.StartupError: (.+)", reports):
        return refusal[1]
    return reports.strip() if status.status == ApplicationStatus.DEPLOY_FAILED else None


def diagnose(config: ModelConfig, is_awaited: bool) -> Problem | None:
    """None if it is only asleep or loading."""
    lacks = shortage([config.groups(1)]) if config.fewest_replicas or is_awaited else []
    if failure := failure_to_start(config.application_name):
        return Problem(failure, is_final=config.application_name in serve.status().applications)
    return Problem(lacks[0]) if lacks else None
