"""A Ray cluster that somebody else started."""

import logging
import socket
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar
from urllib.parse import urlsplit

import ray

from lockstep.cluster.ray_internals import HEAD_NODE, IsolatedJob, head_node_id
from lockstep.engine.errors import StartupError

Result = TypeVar("Result")


@contextmanager
def connected_to(address: str) -> Iterator[None]:
    """Joins it, from one of its nodes. What is deployed through Serve outlives the connection."""
    try:
        if address != "auto":
            _require_listening(address)
        # Serve's tracebacks stay in the cluster's logs. The command gives the cause itself.
        ray.init(
            address, job_config=IsolatedJob(), logging_level=logging.ERROR, log_to_driver=False
        )
    except (OSError, ValueError, RuntimeError, ray.exceptions.RayError) as error:
        cause = str(error).strip().partition("\n")[0]
        raise StartupError(f"cannot join the Ray cluster at {address}: {cause}") from error
    try:
        yield
    finally:
        ray.shutdown()


def call_on_head(function: Callable[[], Result]) -> Result:
    """Calls it on the head node, whose loopback no other node can reach."""
    if ray.get_runtime_context().get_node_id() == head_node_id():
        return function()
    task = ray.remote(function).options(num_cpus=0, resources={HEAD_NODE: 0.001})
    result: Result = ray.get(task.remote())
    return result


def _require_listening(address: str) -> None:
    """Fails at once if no head is there. Ray itself would go on trying for minutes."""
    parts = urlsplit(f"//{address}")
    if "://" in address or not (parts.hostname and parts.port):
        raise ValueError("give the head's HOST:PORT, such as 10.0.0.1:6379, or auto")
    socket.create_connection((parts.hostname, parts.port), timeout=10).close()
