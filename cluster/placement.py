"""What a replica group asks of Ray, and how its leader is found again."""

import ray

from lockstep.engine.config import EngineConfig

RANK_SLOT = "lockstep_rank"
"""A node declares one for each rank that it hosts. On a small machine, ranks outnumber cores."""


def rank_resources(config: EngineConfig) -> dict[str, float]:
    return {RANK_SLOT: 1}


def group_bundles(config: EngineConfig) -> list[dict[str, float]]:
    """The first bundle holds the group's supervisor, and each of the others a rank."""
    return [{"CPU": 0.01}] + [rank_resources(config)] * config.tensor_parallel_size


def ranks_on_this_node() -> int:
    here = ray.get_runtime_context().get_node_id()
    return next(int(node["Resources"][RANK_SLOT]) for node in ray.nodes() if node["NodeID"] == here)


def leader_name(model: str, group_id: str) -> str:
    return f"lockstep/{model}/{group_id}"


def live_groups(model: str) -> set[str]:
    """Leaders are named actors, so Ray itself keeps the list, and forgets the dead."""
    names = (name.rpartition("/") for name in ray.util.list_named_actors())
    return {group_id for prefix, _, group_id in names if prefix == f"lockstep/{model}"}
