"""Finds the leaders of a model's groups through Ray, and opens links to them."""

import asyncio
import re
from typing import Any

import ray

from lockstep.cluster.rpc.codec import PROTOCOL_VERSION
from lockstep.cluster.rpc.connection import Connection
from lockstep.cluster.rpc.link import GroupLink
from lockstep.cluster.rpc.messages import Hello
from lockstep.engine.distributed.channel import Endpoint
from lockstep.engine.errors import UnavailableError

# During an upgrade that changes the messages, each gateway finds only its own kind.
_LEADERS = f"lockstep-{PROTOCOL_VERSION}"


def leader_name(model: str, group_id: str) -> str:
    return f"{_LEADERS}/{model}/{group_id}"


def live_groups(model: str) -> set[str]:
    """The ids of a model's groups. Leaders are named actors, so Ray keeps the list."""
    names = (name.rpartition("/") for name in ray.util.list_named_actors())
    return {group_id for prefix, _, group_id in names if prefix == f"{_LEADERS}/{model}"}


def has_foreign_leaders() -> bool:
    """Whether groups of another release are running, with which this one cannot speak."""
    actors: list[Any] = ray.util.list_named_actors(all_namespaces=True)  # a driver has its own
    prefixes = {each["name"].partition("/")[0] for each in actors if "/" in each["name"]}
    return any(re.fullmatch(r"lockstep(-\w+)?", each) for each in prefixes - {_LEADERS})


async def open_link(model: str, group_id: str, timeout_s: float) -> GroupLink:
    """A link, once the group can answer. Raises `LookupError` if there is no such group."""
    try:
        leader = await asyncio.to_thread(ray.get_actor, leader_name(model, group_id))
    except ValueError:
        raise LookupError(group_id) from None
    endpoint = Endpoint(*await leader.accept_gateway.remote(timeout_s))
    try:
        async with asyncio.timeout(timeout_s):
            connection = await Connection.connect(endpoint)
            hello = await connection.receive()
    except OSError as error:
        raise UnavailableError(
            f"a gateway cannot reach group {group_id} at port {endpoint.port} of "
            f"{endpoint.host}: {str(error) or 'nothing answers'}"
        ) from error
    assert isinstance(hello, Hello)
    return GroupLink(
        group_id,
        hello,
        connection,
        lambda: leader.wait_closed.remote(endpoint.key),
        leader.update.remote,
    )
