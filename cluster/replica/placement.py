"""What a replica group asks of Ray, and whether the nodes can give it."""

import math
from collections import Counter
from collections.abc import Collection, Sequence
from operator import itemgetter
from typing import TypeVar

import ray

from lockstep.cluster.ray_internals import draining_nodes
from lockstep.cluster.replica.needs import Groups, pool_resource
from lockstep.engine.config import EngineConfig
from lockstep.engine.devices import host

Config = TypeVar("Config", bound=EngineConfig)

RANK_SLOT = "lockstep_rank"
"""A node may declare one for each CPU rank that it hosts, so that ranks can outnumber its cores."""


def rank_needs(config: EngineConfig) -> tuple[str, int]:
    """The Ray resource that one rank takes, and how much of it."""
    if config.device == "cuda" or (config.device == "auto" and "GPU" in ray.cluster_resources()):
        return "GPU", 1
    return (RANK_SLOT, 1) if RANK_SLOT in ray.cluster_resources() else ("CPU", config.threads or 1)


def _needs(groups: Groups) -> tuple[list[str], int]:
    """The resources that one rank takes, the scarcest first, and how much it takes of each."""
    (resource, amount), pool = rank_needs(groups.config), groups.worker_pool
    return [pool_resource(pool), resource] if pool else [resource], amount


def group_bundles(groups: Groups) -> list[dict[str, float]]:
    """A bundle for each rank or, in a pipeline, for each stage, which keeps that on one node.

    The group's supervisor needs nothing, and sits beside the leader.
    """
    (resources, amount), ranks = _needs(groups), _ranks_in_a_bundle(groups.config)
    return [dict.fromkeys(resources, amount * ranks)] * (groups.config.world_size // ranks)


def _ranks_in_a_bundle(config: EngineConfig) -> int:
    return config.tensor_parallel_size if config.pipeline_parallel_size > 1 else 1


def group_strategy(groups: Groups) -> str:
    """The placement group's strategy.

    PACK only tries to keep a group on one node. Serve replaces the groups when this changes.
    """
    fits, span_nodes = groups.config.world_size <= max(1, _most_room(groups)), groups.span_nodes
    return "STRICT_PACK" if span_nodes == "never" or (span_nodes == "auto" and fits) else "PACK"


def shortage(models: Sequence[Groups]) -> list[str]:
    """What the nodes that are there now would lack for the fewest of each, were they empty."""
    needed: Counter[str] = Counter()
    lacks = []
    for each in models:
        resources, amount = _needs(each)
        needed.update(dict.fromkeys(resources, each.fewest * each.config.world_size * amount))
        if amount > 1 and not _most_room(each):
            lacks.append(
                f"a rank needs {amount} {resources[0]} on one node, and no node has so many"
            )
    present = ray.cluster_resources()
    lacks += [
        f"the ranks need {amount} {resource}, and the cluster has {present.get(resource, 0):g}"
        for resource, amount in needed.items()
        if amount > present.get(resource, 0)
    ]
    return lacks or _unpackable(models)


def _unpackable(models: Sequence[Groups]) -> list[str]:
    """Places what must be whole, largest first, each on the tightest node for it."""
    wholes: list[tuple[int, str, str]] = []
    for each in models:
        ((resource, *_), amount), stages = _needs(each), each.config.pipeline_parallel_size
        if group_strategy(each) == "STRICT_PACK":
            wholes += [(amount * each.config.world_size, resource, "group")] * each.fewest
        elif stages > 1:
            stage = amount * each.config.tensor_parallel_size, resource, "stage"
            wholes += [stage] * each.fewest * stages
    nodes = [Counter(node["Resources"]) for node in ray.nodes() if node["Alive"]]
    for amount, resource, whole in sorted(wholes, reverse=True):
        if not (roomy := [node for node in nodes if node[resource] >= amount]):
            most = max(node[resource] for node in nodes)
            return [
                f"a {whole} needs {amount} {resource} on one node, and no node has so many left: "
                + (
                    "--span-nodes allow would split it"
                    if whole == "group"
                    else f"a lower --tp, with stages of {most:g} {resource}, would fit"
                )
            ]
        min(roomy, key=itemgetter(resource))[resource] -= amount
    return []


def ranks_on_this_node(config: EngineConfig) -> int:
    """The most ranks that this node may come to hold. They divide its cores and memory."""
    return max(1, _room_by_node(*rank_needs(config))[ray.get_runtime_context().get_node_id()])


def with_share_of_cores(config: Config, models: Sequence[Groups]) -> Config:
    """Settles the `threads` of the current CPU group, if `models` cannot fill its nodes with ranks.

    Each rank still reserves one `CPU`, so that models and replicas can be added with no restart.
    """
    if RANK_SLOT in ray.cluster_resources():
        return config
    on_cpus = [each for each in models if each.config.device != "cuda"]
    needed = sum(
        each.most * each.config.world_size * (each.config.threads or 1) for each in on_cpus
    )
    room, cores = _room_by_node(*rank_needs(config)), host.cores()
    cpus = max(1, min(room.get(node, 0) for node in _nodes_of_group()))
    share = min(cpus, cores) // max(1, needed)
    return config.model_copy(update={"threads": share}) if share > max(1, cores // cpus) else config


def other_nodes_of_group() -> set[str]:
    """Those of the current group's nodes that hold only followers."""
    return _nodes_of_group() - {ray.get_runtime_context().get_node_id()}


def first_departure(nodes: Collection[str]) -> float:
    """The Unix time at which the first of these nodes goes: infinity, if none is being drained."""
    return min((at for node, at in draining_nodes().items() if node in nodes), default=math.inf)


def _nodes_of_group() -> set[str]:
    table = ray.util.placement_group_table(ray.util.get_current_placement_group())
    return set(table["bundles_to_node_id"].values())


def _most_room(groups: Groups) -> int:
    """The most ranks of these groups that any node holds."""
    resources, amount = _needs(groups)
    return max(_room_by_node(resources[0], amount).values(), default=0)


def _room_by_node(resource: str, amount: int) -> dict[str, int]:
    nodes = (node for node in ray.nodes() if node["Alive"])
    return {node["NodeID"]: int(node["Resources"].get(resource, 0) // amount) for node in nodes}
