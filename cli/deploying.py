"""Takes a configuration to the point where its gateway says that it serves."""

import http.client
import logging
import time
from contextlib import closing, suppress

from lockstep.deployments.config import ServerConfig
from lockstep.engine.errors import StartupError

logger = logging.getLogger(__name__)

_HEALTH_TIMEOUT_S = 120


def deploy(config: ServerConfig, address: str, wait_for_nodes_s: int) -> None:
    from lockstep.cluster.remote import connected_to
    from lockstep.deployments.application import on_this_cluster
    from lockstep.deployments.pinning import pin_revision

    pinned = list(map(pin_revision, config.models))
    with connected_to(address):
        models = list(map(on_this_cluster, pinned))
        put_in_service(config.model_copy(update={"models": models}), wait_for_nodes_s)


def put_in_service(
    config: ServerConfig, wait_for_nodes_s: int = 0, port_lender: str | None = None
) -> None:
    """On the Ray that this process has joined."""
    from lockstep.deployments.rollout import roll_out

    logging.getLogger("ray.serve").disabled = True  # it would repeat our progress lines
    for model in config.models:
        count, size = max(1, model.fewest_replicas), model.tensor_parallel_size
        logger.info("Loading %s: %d replica(s) of %d rank(s)", model.name, count, size)
    roll_out(config, wait_for_nodes_s, port_lender)
    deadline = time.monotonic() + _HEALTH_TIMEOUT_S
    while not _is_healthy(config):
        if time.monotonic() > deadline:
            raise StartupError(f"the models have loaded, but {config.url}/health does not say so")
        time.sleep(0.1)
    logger.info("Serving %s at %s/v1", ", ".join(each.name for each in config.models), config.url)


def _is_healthy(config: ServerConfig) -> bool:
    with (
        suppress(OSError),
        closing(http.client.HTTPConnection(config.host, config.port, timeout=10)) as connection,
    ):
        connection.request("GET", "/health")
        return connection.getresponse().status == 200
    return False
