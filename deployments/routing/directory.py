"""All that routing asks of the cluster that it runs on."""

from typing import NamedTuple, Protocol

from lockstep.cluster.rpc.link import GroupLink
from lockstep.deployments.config import ModelConfig


class Problem(NamedTuple):
    """Why a model has no group."""

    cause: str
    is_final: bool = False  # whether it lasts until something is mended, so waiting is no use


class Directory(Protocol):
    """Finds and wakes groups. Its methods raise `RayError` while the head node is out of reach."""

    async def find_groups(self, config: ModelConfig) -> set[str]: ...

    async def connect(self, config: ModelConfig, group_id: str) -> GroupLink:
        """A link, once the group can answer. Raises `LookupError` if there is no such group."""

    async def diagnose(self, config: ModelConfig, is_awaited: bool) -> Problem | None:
        """Why the model has no group, or None if it is only asleep or loading."""

    async def wake(self, config: ModelConfig) -> None:
        """Keeps a call waiting until the model has a group."""
