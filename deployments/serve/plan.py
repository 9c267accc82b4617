"""Says what a rollout would change on the connected Ray cluster, and changes nothing."""

import json
import math
from collections.abc import Iterator
from functools import partial

from pydantic import BaseModel

from lockstep.cluster.ray_internals import DeploymentIdentity, deployed_identity
from lockstep.deployments.config import ModelConfig, ServerConfig
from lockstep.deployments.serve.deployments import code_version, gateway_options, group_identity
from lockstep.deployments.serve.rollout import left_out, shortages, target_of
from lockstep.deployments.serve.state import (
    GATEWAY_APPLICATION,
    MODEL_DEPLOYMENT,
    PREFILL_DEPLOYMENT,
    Applications,
    applications,
    failure_to_start,
    running_config,
)


def describe_rollout(config: ServerConfig, prune: bool, may_wait: bool) -> Iterator[str]:
    """A line for the gateways and for each model, which starts with what would be done to it."""
    found = applications()
    running, wanted = running_config(found), target_of(config, found, prune)
    lacks = shortages(wanted.models, deadline=math.inf if may_wait else 0)
    before = {each.application_name: each for each in (running.models if running else [])}

    gateways = dict.fromkeys(gateway_options(wanted), DeploymentIdentity(code_version()))
    action = _action(GATEWAY_APPLICATION, gateways, found)
    yield _line(action, "the gateways", _differences(running, wanted))
    for model in wanted.models:
        name = model.application_name
        action = _action(name, _identities(model), found) if model in config.models else "keep"
        yield _line(action, model.name, _differences(before.get(name), model))
    for name in sorted(left_out(wanted, found) if prune else ()):
        yield _line("remove", before[name].name if name in before else name, [])
    for lack in lacks:
        yield _line("wait", "for nodes", [lack])


def _identities(model: ModelConfig) -> dict[str, DeploymentIdentity]:
    configs = {MODEL_DEPLOYMENT: model, PREFILL_DEPLOYMENT: model.prefill_pool}
    return {name: group_identity(each) for name, each in configs.items() if each}


def _action(application: str, wanted: dict[str, DeploymentIdentity], found: Applications) -> str:
    if application not in found:
        return "add"
    deployed = wanted.keys() & found[application].deployments.keys()
    is_same = all(deployed_identity(application, name) == wanted[name] for name in deployed)
    return (
        "keep" if deployed and is_same and not failure_to_start(found[application]) else "replace"
    )


def _differences(old: BaseModel | None, new: BaseModel) -> list[str]:
    if old is None:
        return []
    before, after = (each.model_dump(mode="json", exclude={"models"}) for each in (old, new))
    # Keys are only counted: a digest would let a weak one be guessed.
    had, has = (set(each.pop("api_key_sha256", ())) for each in (before, after))
    keys = [f"{len(has - had)} API key(s) added and {len(had - has)} removed"] * (had != has)
    spelled = partial(json.dumps, ensure_ascii=False)
    return keys + [
        f"{name} {spelled(before[name])} -> {spelled(value)}"
        for name, value in after.items()
        if value != before[name]
    ]


def _line(action: str, subject: str, reasons: list[str]) -> str:
    action = "update" if action == "keep" and reasons else action
    return f"{action:8}{subject}" + (f": {', '.join(reasons)}" if reasons else "")
