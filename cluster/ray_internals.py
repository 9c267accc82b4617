"""Every call that Ray does not promise to keep. Check each before allowing a newer Ray."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import TYPE_CHECKING, Any, NamedTuple
from unittest.mock import patch

import ray
from ray._private.node import Node
from ray.experimental import internal_kv
from ray.job_config import JobConfig

if TYPE_CHECKING:
    from ray.serve import Deployment
    from ray.serve.schema import ServeInstanceDetails

HEAD_NODE = "node:__internal_head__"
"""A resource that only the head has."""

_KV_NAMESPACE = "lockstep"


class IsolatedJob(JobConfig):
    """A job whose workers do not import from our working directory, which may hold a checkpoint."""

    def _serialize(self) -> str:
        self._py_driver_sys_path.clear()
        return super()._serialize()


@contextmanager
def starting_lightly(meanwhile: Callable[[], object]) -> Iterator[None]:
    """For `ray.init`: leaves out the dashboard and the autoscaler, which one node does not need.

    It calls `meanwhile` as the raylet comes up, which Ray would only wait for.
    """
    start_raylet = Node.start_raylet

    def start_raylet_and_work(*arguments: Any, **keywords: Any) -> None:
        start_raylet(*arguments, **keywords)
        meanwhile()

    with (
        patch.object(Node, "start_api_server"),
        patch.object(Node, "start_monitor"),
        patch.object(Node, "start_raylet", start_raylet_and_work),
        patch.object(ray._private.utils, "get_dashboard_dependency_error"),  # a minimal agent
    ):
        yield


def passing_on_errors(report: Callable[[str], None]) -> AbstractContextManager[object]:
    """Once connected: gives `report` the cluster's errors, which Ray would print in its own way."""

    def pass_on(data: dict[str, Any], **_: object) -> None:
        report("\n".join(data["lines"]))

    return patch.object(ray._private.worker, "print_to_stdstream", pass_on)


def head_node_id() -> str:
    nodes = (node for node in ray.nodes() if node["Alive"] and HEAD_NODE in node["Resources"])
    return str(next(nodes)["NodeID"])


def draining_nodes() -> dict[str, float]:
    """When each node that is being drained will go, in Unix seconds, or 0 if nobody said."""
    deadlines_ms = ray._private.state.state.get_draining_nodes()
    return {node: deadline_ms / 1000 for node, deadline_ms in deadlines_ms.items()}


def kv_get(key: str) -> bytes | None:
    """Reads the cluster's key-value store, which the head keeps."""
    value: bytes | None = internal_kv._internal_kv_get(key, namespace=_KV_NAMESPACE)
    return value


def kv_put(key: str, value: bytes) -> None:
    internal_kv._internal_kv_put(key, value, namespace=_KV_NAMESPACE)


def kv_create(key: str, value: bytes) -> bool:
    """False, with nothing written, if the key is taken."""
    return not internal_kv._internal_kv_put(key, value, overwrite=False, namespace=_KV_NAMESPACE)


def kv_delete(key: str) -> None:
    internal_kv._internal_kv_del(key, namespace=_KV_NAMESPACE)


class RayStorage:
    """The same store, for entries that all gateways share and that outlast any of them."""

    get, put = staticmethod(kv_get), staticmethod(kv_put)

    def delete_all(self, prefix: str) -> None:
        internal_kv._internal_kv_del(prefix, del_by_prefix=True, namespace=_KV_NAMESPACE)

    def keys(self, prefix: str) -> list[str]:
        keys = internal_kv._internal_kv_list(prefix, namespace=_KV_NAMESPACE)
        return [key.decode() for key in keys]


def with_version(deployment: Any, version: str) -> "Deployment":
    """Gives a deployment a version. With none, `serve.run` replaces every replica every time."""
    versioned: Deployment = deployment.options(version=version, _internal=True)
    return versioned


class DeploymentIdentity(NamedTuple):
    """What Serve replaces a deployment's replicas for, when it changes."""

    version: str
    bundles: list[dict[str, float]] | None = None
    strategy: str | None = None


def deployed_identity(application: str, deployment: str) -> DeploymentIdentity:
    info, _ = _serve_client().get_deployment_info(deployment, application)
    replica = info.replica_config
    return DeploymentIdentity(
        info.version, replica.placement_group_bundles, replica.placement_group_strategy
    )


def serve_details() -> "ServeInstanceDetails | None":
    """What Serve's REST API reports, with no need of the dashboard. None if Serve is not up."""
    from ray.serve.schema import ServeInstanceDetails

    if not (client := _serve_client()):
        return None
    details = client.get_serve_details()
    for application in details["applications"].values():
        for deployment in application["deployments"].values():
            # To validate it, Ray pickles a router's class, which takes tens of milliseconds.
            deployment["deployment_config"].pop("request_router_config", None)
    return ServeInstanceDetails(**details)


def proxy_address() -> tuple[str, int] | None:
    """Where the running Serve's proxies listen. None if it has none."""
    details = serve_details()
    if details is None or details.proxy_location == "Disabled":
        return None
    options = _serve_client().http_config
    return options.host, options.port


def start_deleting(application: str) -> None:
    """Deletes it without waiting: `serve.delete` would give up on a drain that lasts a minute."""
    from ray import serve

    serve.delete(application, _blocking=False)


def _serve_client() -> Any:
    from ray.serve.context import _get_global_client

    return _get_global_client(raise_if_no_controller_running=False)
