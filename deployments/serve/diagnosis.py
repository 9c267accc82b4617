"""Why a model has no group."""

from typing import NamedTuple

from lockstep.cluster.replica.placement import shortage
from lockstep.deployments.config import ModelConfig
from lockstep.deployments.serve.state import applications, failure_to_start


class Problem(NamedTuple):
    cause: str
    is_final: bool = False  # whether it lasts until something is mended, so waiting is no use


def diagnose(config: ModelConfig, is_awaited: bool) -> Problem | None:
    """None if it is only asleep or loading. Blocks on the head."""
    name, found = config.application_name, applications()
    if name not in found:
        return Problem(f"Serve has no application {name}")
    if cause := failure_to_start(found[name]):
        return Problem(cause, is_final=True)
    lacks = shortage([config.groups(1)]) if config.fewest_replicas or is_awaited else []
    return Problem(lacks[0]) if lacks else None
