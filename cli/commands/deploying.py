"""Takes a configuration to the point where its gateway says that it serves."""

import http.client
import logging
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from urllib.parse import urlencode

from lockstep.deployments.config import ModelConfig, ServerConfig
from lockstep.engine.errors import StartupError

logger = logging.getLogger(__name__)

_HEALTH_TIMEOUT_S = 120


def deploy(config: ServerConfig, address: str, wait_for_nodes_s: int, prune: bool) -> None:
    """With `prune`, the cluster's other models are removed."""
    from lockstep.cluster.launch.remote import connected_to
    from lockstep.deployments.serve.deployments import on_this_cluster
    from lockstep.deployments.serve.pinning import pin_revision

    pinned = []
    for model in config.models:
        with naming(model, config):
            pinned.append(pin_revision(model))
    with connected_to(address):
        models = list(map(on_this_cluster, pinned))
        put_in_service(config.model_copy(update={"models": models}), wait_for_nodes_s, prune)


@contextmanager
def naming(model: ModelConfig, config: ServerConfig) -> Iterator[None]:
    """Among several models, an error says whose it is."""
    try:
        yield
    except StartupError as error:
        if len(config.models) == 1:
            raise
        raise StartupError(f"{str(error).rstrip('.')}; {model.name} did not start") from error


def put_in_service(
    config: ServerConfig,
    wait_for_nodes_s: int = 0,
    prune: bool = False,
    port_lender: str | None = None,
) -> None:
    """On the Ray that this process has joined."""
    from lockstep.deployments.serve.rollout import roll_out

    logging.getLogger("ray.serve").disabled = True  # it would repeat our progress lines
    for model in config.models:
        count, size = max(1, model.fewest_replicas), model.tensor_parallel_size
        logger.info("Loading %s: %d replica(s) of %d rank(s)", model.name, count, size)
    server = roll_out(config, prune, wait_for_nodes_s, port_lender)
    deadline = time.monotonic() + _HEALTH_TIMEOUT_S
    while not _is_ready(server, config.models):
        if time.monotonic() > deadline:
            raise StartupError(f"the models have loaded, but {server.url}/ready does not say so")
        time.sleep(0.1)
    logger.info("Serving %s at %s/v1", ", ".join(each.name for each in server.models), server.url)


def _is_ready(config: ServerConfig, models: list[ModelConfig]) -> bool:
    """Asks only after these models, and not after those that may be asleep already."""
    awake = [("model", each.name) for each in models if each.fewest_replicas]
    with (
        suppress(OSError),
        closing(http.client.HTTPConnection(config.host, config.port, timeout=10)) as connection,
    ):
        connection.request("GET", f"/ready?{urlencode(awake)}" if awake else "/health")
        return connection.getresponse().status == 200
    return False
