"""What a replica group asks of Ray, and how its leader is found again."""

from collections import Counter
from collections.abc import Sequence
from operator import itemgetter

import ray

from lockstep.cluster.groups import Groups, Spanning
from lockstep.engine.config import EngineConfig

RANK_SLOT = "lockstep_rank"
"""A node may declare one for each CPU rank that it hosts, so that ranks can outnumber its cores."""


def rank_needs(config: EngineConfig) -> tuple[str, int]:
    if config.device == "cuda" or (config.device == "auto" and "GPU" in ray.cluster_resources()):
        return "GPU", 1
    return (RANK_SLOT, 1) if RANK_SLOT in ray.cluster_resources() else ("CPU", config.threads or 1)


def group_bundles(config: EngineConfig) -> list[dict[str, float]]:
    """One for each rank. The group's supervisor needs nothing, and sits beside the leader."""
    return [dict([rank_needs(config)])] * config.tensor_parallel_size


def group_strategy(config: EngineConfig, span_nodes: Spanning) -> str:
    """PACK only tries to keep a group on one node. Serve replaces the groups when this changes."""
    size = config.tensor_parallel_size
    fits = size <= max([1, *_room_by_node(config).values()])
    return "STRICT_PACK" if span_nodes == "never" or (span_nodes == "auto" and fits) else "PACK"


def shortage(models: Sequence[Groups]) -> list[str]:
    """What the nodes that are there now would lack for the fewest of each, were they empty."""
    needed: Counter[str] = Counter()
    lacks = []
    for each in models:
        resource, amount = rank_needs(each.config)
        needed[resource] += each.fewest * each.config.tensor_parallel_size * amount
        if amount > 1 and not any(_room_by_node(each.config).values()):
            lacks.append(f"a rank needs {amount} {resource} on one node, and no node has so many")
    present = ray.cluster_resources()
    lacks += [
        f"the ranks need {amount} {resource}, and the cluster has {present.get(resource, 0):g}"
        for resource, amount in needed.items()
        if amount > present.get(resource, 0)
    ]
    return lacks or _unpackable(models)


def _unpackable(models: Sequence[Groups]) -> list[str]:
    """Places the groups that must be whole, largest first, each on the tightest node for it."""
    wholes: list[tuple[int, str]] = []
    for each in models:
        if group_strategy(each.config, each.span_nodes) == "STRICT_PACK":
            resource, amount = rank_needs(each.config)
            wholes += [(amount * each.config.tensor_parallel_size, resource)] * each.fewest
    nodes = [Counter(node["Resources"]) for node in ray.nodes() if node["Alive"]]
    for amount, resource in sorted(wholes, reverse=True):
        if not (roomy := [node for node in nodes if node[resource] >= amount]):
            return [
                f"a group needs {amount} {resource} on one node, and no node has so many left: "
                "--span-nodes allow would split it"
            ]
        min(roomy, key=itemgetter(resource))[resource] -= amount
    return []


def ranks_on_this_node(config: EngineConfig) -> int:
    """The most that it may come to hold. They divide its cores and memory."""
    return max(1, _room_by_node(config)[ray.get_runtime_context().get_node_id()])


def _room_by_node(config: EngineConfig) -> dict[str, int]:
    resource, amount = rank_needs(config)
    nodes = (node for node in ray.nodes() if node["Alive"])
    return {node["NodeID"]: int(node["Resources"].get(resource, 0) // amount) for node in nodes}
