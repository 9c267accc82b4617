"""Takes a configuration to the point where its gateway says that it serves."""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from urllib.parse import urlencode

from lockstep.cli.client.endpoint import Endpoint
from lockstep.deployments.config import ModelConfig, ServerConfig
from lockstep.deployments.frontend.key_file import read_key_file
from lockstep.engine.errors import StartupError

logger = logging.getLogger(__name__)

_HEALTH_TIMEOUT_S = 120


def deploy(config: ServerConfig, address: str, wait_for_nodes_s: int, prune: bool) -> None:
    """Deploy to the Ray cluster at `address`. With `prune`, its other models are removed."""
    with _settled_on(address, config) as settled:
        put_in_service(settled, wait_for_nodes_s, prune)


def dry_run(config: ServerConfig, address: str, wait_for_nodes_s: int, prune: bool) -> list[str]:
    """What `deploy` would do. It refuses what that would refuse before loading."""
    from lockstep.deployments.serve.plan import describe_rollout

    with _settled_on(address, config) as settled:
        return list(describe_rollout(settled, prune, may_wait=wait_for_nodes_s > 0))


@contextmanager
def _settled_on(address: str, config: ServerConfig) -> Iterator[ServerConfig]:
    """Joins the cluster, and fixes each model's revision and device."""
    from lockstep.cluster.launch.remote import call_on_head, connected_to
    from lockstep.deployments.serve.deployments import on_this_cluster
    from lockstep.deployments.serve.pinning import pin_revision

    pinned = []
    for model in config.models:
        with naming(model, config):
            pinned.append(pin_revision(model))
    with connected_to(address):
        file = config.api_keys_file
        if file and (problem := call_on_head(partial(_problem_of, file))):
            raise StartupError(f"on the head node, {problem}")
        yield config.model_copy(update={"models": list(map(on_this_cluster, pinned))})


def _problem_of(key_file: Path) -> str | None:
    try:
        read_key_file(key_file)
    except StartupError as error:
        return str(error)
    return None


@contextmanager
def naming(model: ModelConfig, config: ServerConfig) -> Iterator[None]:
    """Among several models, an error says whose it is."""
    try:
        yield
    except StartupError as error:
        if len(config.models) == 1:
            raise
        raise StartupError(f"{str(error).rstrip('.')}; {model.name} did not start") from error


def put_in_service(config: ServerConfig, wait_for_nodes_s: int = 0, prune: bool = False) -> None:
    """Deploy to the Ray that this process has joined, and wait until the head's gateway serves."""
    from lockstep.cluster.launch.remote import call_on_head
    from lockstep.deployments.serve.rollout import roll_out

    logging.getLogger("ray.serve").disabled = True  # it would repeat our progress lines
    for model in config.models:
        pools = zip(model.pools(max(1, model.fewest_replicas)), ("", "prefill "), strict=False)
        sizes = (
            f"{it.fewest} {kind}replica(s) of {it.config.world_size} rank(s)" for it, kind in pools
        )
        logger.info("Loading %s: %s", model.name, " and ".join(sizes))
    server = roll_out(config, prune, wait_for_nodes_s)
    # Only these models are asked after, and not those of them that may be asleep already.
    awake = [("model", each.name) for each in config.models if each.fewest_replicas]
    route = f"/ready?{urlencode(awake)}" if awake else "/health"
    if not call_on_head(lambda: _becomes_ready(server.url, route)):
        raise StartupError(f"the models have loaded, but {server.url}/ready does not say so")
    logger.info("Serving %s at %s/v1", ", ".join(each.name for each in server.models), server.url)


def _becomes_ready(url: str, route: str) -> bool:
    deadline = time.monotonic() + _HEALTH_TIMEOUT_S
    return Endpoint(url).poll(route, while_=lambda: time.monotonic() < deadline)
