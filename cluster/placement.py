"""What a replica group asks of Ray, and how its leader is found again."""

import ray

from lockstep.engine.config import EngineConfig

RANK_SLOT = "lockstep_rank"
"""A node declares one for each CPU rank that it hosts: ranks may outnumber its cores."""


def rank_resources(config: EngineConfig) -> dict[str, float]:
    return {"GPU" if config.device == "cuda" else RANK_SLOT: 1}


def group_strategy(config: EngineConfig, replicas: int) -> str:
    """Keep each group on one node if the nodes can hold them all so. PACK alone only tries to."""
    (resource,) = rank_resources(config)
    offers = (node["Resources"].get(resource, 0) for node in ray.nodes() if node["Alive"])
    whole_groups = sum(offer // config.tensor_parallel_size for offer in offers)
    return "STRICT_PACK" if whole_groups >= replicas else "PACK"


def group_bundles(config: EngineConfig) -> list[dict[str, float]]:
    """The first bundle holds the group's supervisor, and each of the others a rank."""
    return [{"CPU": 0.01}] + [rank_resources(config)] * config.tensor_parallel_size


def ranks_on_this_node() -> int:
    here = ray.get_runtime_context().get_node_id()
    (resources,) = (node["Resources"] for node in ray.nodes() if node["NodeID"] == here)
    return max(1, int(resources.get(RANK_SLOT, 0)))


def leader_name(model: str, group_id: str) -> str:
    return f"lockstep/{model}/{group_id}"


def live_groups(model: str) -> set[str]:
    """Leaders are named actors, so Ray itself keeps the list, and forgets the dead."""
    names = (name.rpartition("/") for name in ray.util.list_named_actors())
    return {group_id for prefix, _, group_id in names if prefix == f"lockstep/{model}"}
