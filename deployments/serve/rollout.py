"""Brings the connected Ray cluster to a configuration, or else back to the one that served."""

import logging
import time
from collections.abc import Collection

from pydantic import ValidationError
from ray import serve
from ray.serve.schema import ApplicationStatus

from lockstep.cluster.ray_internals import proxy_address, start_deleting
from lockstep.cluster.replica.placement import shortage
from lockstep.cluster.replica.state_store import clear_state
from lockstep.cluster.rpc.discovery import has_foreign_leaders
from lockstep.deployments.config import ModelConfig, ServerConfig
from lockstep.deployments.frontend.keys import KEY_VARIABLE
from lockstep.deployments.serve.deployments import (
    QUIET,
    gateway_application,
    gateway_options,
    model_application,
    on_this_cluster,
)
from lockstep.deployments.serve.pinning import pin_revision
from lockstep.deployments.serve.state import (
    GATEWAY_APPLICATION,
    Applications,
    applications,
    clear_failure,
    failure_to_start,
    is_ours,
    replica_ids,
    running_config,
    stored_settings,
)
from lockstep.engine.errors import LockstepError, StartupError, first_problem

logger = logging.getLogger(__name__)

_POLL_S = 0.1
_REPORT_S = 60
_TAKEOVER_S = 60
_KEY_SETTINGS = {"api_key_sha256", "api_keys_file"}


def roll_out(
    config: ServerConfig, prune: bool = False, wait_for_nodes_s: float = 0
) -> ServerConfig:
    """Deploy these models, wait until they run, and return the whole server's settings.

    Unchanged models keep serving. Those that are left out are removed only under `prune`.
    """
    before = applications()
    previous = running_config(before)
    wanted = target_of(config, before, prune)
    deadline = time.monotonic() + wait_for_nodes_s
    for lack in shortages(wanted.models, deadline):
        logger.info("Waiting for nodes: %s", lack)

    serve.start(proxy_location="Disabled", logging_config=QUIET)  # one that runs stays as it is
    for model in config.models:
        if model.application_name not in before:  # an earlier model of this name may have changed
            clear_state(model.name)
    if has_foreign_leaders():
        _replace_gateways(wanted)
    _submit(wanted, config.models, left_out(wanted, before) if prune else ())
    try:
        _await_running(config.models, deadline)
    except StartupError as error:
        served = [each for each in (previous.models if previous else []) if _serves(each, before)]
        if previous and served and running_config(applications()) in (wanted, previous):
            outcome = _roll_back(wanted, previous, served, wait_for_nodes_s)
            raise StartupError(f"{error}, {outcome}") from error
        raise
    return wanted


def target_of(config: ServerConfig, found: Applications, prune: bool) -> ServerConfig:
    """The whole server's settings once `config` is deployed, unless this cluster rules that out."""
    _require_names_free(config, found)
    if prune:
        _require_keys_kept(config, found)
    is_whole = prune or not stored_settings(found)
    wanted = config if is_whole else merged(running_config(found), config)
    _require_address_usable(wanted, found)
    if len(wanted.models) > len(config.models) and has_foreign_leaders():
        raise StartupError("another Lockstep runs the other models: upgrade all, with --config")
    return wanted


def left_out(config: ServerConfig, found: Applications) -> set[str]:
    """Those of our applications that a server with these settings does not have."""
    return {name for name, each in found.items() if is_ours(each)} - _names(config.models)


def merged(running: ServerConfig | None, given: ServerConfig) -> ServerConfig:
    """The running settings, with the given ones in their place and the given models added."""
    if running is None:
        raise StartupError(
            "this Lockstep cannot read the running server's settings: replace them with --config"
        )
    models = {each.name: each for each in [*running.models, *given.models]}
    changes = given.model_dump(include=given.model_fields_set - {"models"})
    try:
        return ServerConfig.model_validate(
            running.stored() | changes | {"models": list(models.values())}
        )
    except ValidationError as error:
        raise StartupError(f"beside the running models, {first_problem(error)[1]}") from error


def start_draining_gateways() -> None:
    """Have them take no more calls, and end once they have answered those in hand."""
    start_deleting(GATEWAY_APPLICATION)


def has_gateways() -> bool:
    return GATEWAY_APPLICATION in applications()


def _submit(config: ServerConfig, models: list[ModelConfig], removed: Collection[str]) -> None:
    """Give Serve the gateways' `config` and these of its models. Any that had failed start anew."""
    found = applications()
    failed = {name for name in _names(models) & found.keys() if failure_to_start(found[name])}
    gateways = gateway_application(gateway_options(config), GATEWAY_APPLICATION in failed)
    route = "/" if proxy_address() == (config.host, config.port) else None
    targets = []  # models first: they take the longest, so they get any worker that is ready
    for model in models:
        name = model.application_name
        clear_failure(name)
        application = model_application(model, name in failed)
        targets.append(serve.RunTarget(application, name, route_prefix=None))
    targets.append(serve.RunTarget(gateways, GATEWAY_APPLICATION, route))
    serve.run_many(targets, wait_for_applications_running=False)
    for name in sorted(removed):
        logger.info("Removing %s", name)
        start_deleting(name)

    # Until its next turn, Serve's controller goes on reporting the old failure.
    old_versions = {name: _target_versions(name, found) for name in failed}
    while any(_target_versions(name, applications()) == old for name, old in old_versions.items()):
        time.sleep(_POLL_S)


def _replace_gateways(config: ServerConfig) -> None:
    """Returns once only new ones take calls: old ones could not pass those to the new groups."""
    logger.info("Replacing the gateways first: the running groups are of another Lockstep")
    old = _serving_gateways()
    _submit(config, [], ())
    deadline = time.monotonic() + _TAKEOVER_S  # they may be new already, from an earlier try
    while old & _serving_gateways() and time.monotonic() < deadline:
        time.sleep(_POLL_S)


def _serving_gateways() -> set[str]:
    gateways = applications().get(GATEWAY_APPLICATION)
    return replica_ids(gateways, "RUNNING") if gateways else set()


def _await_running(models: list[ModelConfig], deadline: float) -> None:
    """Waits for these models and the gateways. Missing nodes have until `deadline` to join."""
    titles = {each.application_name: each.name for each in models}
    titles[GATEWAY_APPLICATION] = "the gateway"
    next_report = time.monotonic() + _REPORT_S
    while True:
        found = applications()
        for name, title in titles.items():
            if name not in found or found[name].status == ApplicationStatus.DELETING:
                # No `StartupError`: a rollback would undo what somebody has just done on purpose.
                raise LockstepError(f"{title} was removed while it was starting: deploy it again")
            if cause := failure_to_start(found[name]):
                raise StartupError(f"{cause.rstrip('.')}; {title} did not start")
        late = [name for name in titles if found[name].status != ApplicationStatus.RUNNING]
        if not late:
            return
        if time.monotonic() > next_report:
            next_report += _REPORT_S
            for name in late:  # Serve says here if other work holds the nodes
                reports = (each.message for each in found[name].deployments.values())
                logger.info("Still waiting for %s. %s", titles[name], " ".join(reports))
        shortages(models, deadline)
        time.sleep(_POLL_S)


def _roll_back(
    failed: ServerConfig, previous: ServerConfig, served: list[ModelConfig], wait_for_nodes_s: float
) -> str:
    """Restore all but the keys, lest a revoked one come back. Returns how that went."""
    logger.warning("The deploy has failed: restoring the previous settings")
    restored = previous.model_copy(update=failed.model_dump(include=_KEY_SETTINGS))
    try:
        # Those that came from a Serve config are yet to be pinned.
        changed = [each for each in previous.models if each not in failed.models]
        pinned = [on_this_cluster(pin_revision(each)) for each in changed]
        _submit(restored, pinned, _names(failed.models) - _names(previous.models))
        _await_running(served, time.monotonic() + wait_for_nodes_s)
    except StartupError as error:
        return f"and the previous settings failed too: {error}"
    return "so the previous settings are back in service"


def _serves(model: ModelConfig, found: Applications) -> bool:
    """Whether it has a replica, or sleeps after it has had one."""
    application = found.get(model.application_name)
    return application is not None and (
        application.status == ApplicationStatus.RUNNING or bool(replica_ids(application, "RUNNING"))
    )


def _names(models: list[ModelConfig]) -> set[str]:
    """The applications of a server with these models."""
    return {GATEWAY_APPLICATION, *(each.application_name for each in models)}


def _target_versions(name: str, found: Applications) -> list[str | None] | None:
    if name not in found:
        return None
    return [each.target_version for each in found[name].deployments.values()]


def _require_address_usable(config: ServerConfig, found: Applications) -> None:
    """Refuses to move running gateways, or a proxy of Serve's that has the port."""
    running, proxy = running_config(found), proxy_address()
    in_use = [proxy] if proxy and proxy[1] == config.port else []
    if running and replica_ids(found[GATEWAY_APPLICATION], "RUNNING"):
        in_use.append((running.host, running.port))
    for host, port in in_use:
        if (host, port) != (config.host, config.port):
            raise StartupError(
                f"Serve already listens on {host}:{port} in this cluster: "
                "use that host and port, or first run `serve shutdown`"
            )


def _require_names_free(config: ServerConfig, found: Applications) -> None:
    for name in sorted(_names(config.models) & found.keys()):
        if not is_ours(found[name]):
            raise StartupError(f"Serve has an application named {name} that is not Lockstep's")


def _require_keys_kept(config: ServerConfig, found: Applications) -> None:
    """Refuses to drop the keys unasked: they often come from a variable that a shell may lack."""
    had_keys = any(map(stored_settings(found).get, _KEY_SETTINGS))
    if had_keys and not (config.api_keys_file or "api_key_sha256" in config.model_fields_set):
        raise StartupError(
            f"the running server has API keys: give ${KEY_VARIABLE} or --api-keys-file again, "
            "or remove them with --no-api-key"
        )


def shortages(models: list[ModelConfig], deadline: float) -> list[str]:
    """What the nodes lack for these models. After `deadline`, any lack is an error."""
    lacks = shortage([it for each in models for it in each.pools(max(1, each.fewest_replicas))])
    if lacks and time.monotonic() >= deadline:
        raise StartupError(f"{lacks[0]}. If nodes are on their way, use --wait-for-nodes")
    return lacks
