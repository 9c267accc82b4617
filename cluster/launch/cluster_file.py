"""A file for `ray up`: the parts that we read, and the workers that the models need of it."""

import math
from collections import defaultdict
from collections.abc import Sequence
from fractions import Fraction
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator

from lockstep.cluster.launch.node_settings import NodeSettings
from lockstep.cluster.replica.needs import Groups, pool_resource
from lockstep.engine.config import EngineConfig
from lockstep.engine.errors import StartupError

_WRITTEN_BY_US = ("head_start_ray_commands", "worker_start_ray_commands", "docker")


class _Part(BaseModel):
    """A section of the file, of which we read only some keys."""

    model_config = ConfigDict(extra="allow")  # the rest is for Ray to judge


class Provider(_Part):
    """Where the machines come from: a cloud, or a list of addresses."""

    type: str
    head_ip: str | None = None
    worker_ips: list[str] | None = None


class NodeType(_Part):
    """A kind of machine that a cloud may start."""

    resources: dict[str, int | float] = {}
    min_workers: int | None = None
    max_workers: int | None = None

    @property
    def has_gpus(self) -> bool:
        return bool(self.resources.get("GPU"))

    @property
    def capacity(self) -> int:
        """Its GPUs or, if it has none, its CPUs."""
        return int(self.resources.get("GPU") or self.resources.get("CPU", 0))

    def room_for(self, config: EngineConfig) -> int:
        """How many of these ranks one such machine holds."""
        if config.device == "cuda":
            return int(self.resources.get("GPU", 0))
        return int(self.resources.get("CPU", 0)) // (config.threads or 1)


class ClusterFile(_Part, NodeSettings):
    """The user's description of the machines, before our commands are added."""

    cluster_name: str = Field(pattern=r"^[\w-]+$")
    provider: Provider
    auth_mode: str = "token"  # `ray up` makes one, and copies it to every node
    head_node_type: str | None = None
    available_node_types: dict[str, NodeType] | None = None
    min_workers: int | None = None
    max_workers: int | None = None
    file_mounts: dict[str, str] = {}
    setup_commands: list[str] = []
    head_setup_commands: list[str] = []

    @property
    def is_cloud(self) -> bool:
        return self.provider.type != "local"

    @property
    def worker_types(self) -> dict[str, NodeType]:
        types = self.available_node_types or {}
        return {name: each for name, each in types.items() if name != self.head_node_type}

    @property
    def starting_nodes(self) -> int:
        if self.is_cloud:
            return 1 + sum(each.min_workers or 0 for each in self.worker_types.values())
        counts = (len(self.provider.worker_ips or ()), self.min_workers, self.max_workers)
        return 1 + min(count for count in counts if count is not None)

    def fitted_to(self, models: Sequence[Groups]) -> Self:
        """Keeps only the types of worker that the models use, each with as many as they need."""
        assert self.available_node_types and self.head_node_type
        by_type: dict[str, list[Groups]] = defaultdict(list)
        for each in models:
            by_type[self.type_for(each, models)].append(each)
        workers = {name: self._sized(name, held) for name, held in by_type.items()}
        head = {self.head_node_type: self.available_node_types[self.head_node_type]}
        most = sum(each.max_workers or 0 for each in workers.values())
        return self.model_copy(update={"available_node_types": head | workers, "max_workers": most})

    def type_for(self, groups: Groups, models: Sequence[Groups]) -> str:
        """The type of worker that its `worker_pool` names.

        Those of the `models` that name none share one for each device, so that all groups match:
        the smallest that holds every group whole, or failing that, the largest.
        """
        pool, device = groups.worker_pool, groups.config.device
        if pool not in (None, *self.worker_types):
            raise StartupError(f"worker_pool must be one of {', '.join(self.worker_types)}")
        alike = [it for it in models if (it.worker_pool, it.config.device) == (pool, device)]
        usable = {
            name: each
            for name, each in self.worker_types.items()
            if pool in (None, name) and each.has_gpus == (device == "cuda")
            if all(each.room_for(model.config) for model in alike)
        }
        if not usable:
            named = f" named {pool}" if pool else ""
            need = "a GPU" if device == "cuda" else "enough CPUs and no GPU"
            raise StartupError(f"{groups.config.model} needs a worker type{named} with {need}")
        names = sorted(usable, key=lambda name: usable[name].capacity)
        roomy = (name for name in names if all(_share(it, usable[name]) <= 1 for it in alike))
        return next(roomy, names[-1])

    def _sized(self, name: str, models: Sequence[Groups]) -> NodeType:
        node = self.worker_types[name]
        for config in (each.config for each in models if each.config.pipeline_parallel_size > 1):
            if (room := node.room_for(config)) < config.tensor_parallel_size:
                raise StartupError(
                    f"a stage of {config.model} needs {config.tensor_parallel_size} ranks on one "
                    f"node, and {name} holds {room}: --tp {room} with a higher --pp would fit"
                )
        pool = {pool_resource(name): node.capacity} if models[0].worker_pool else {}
        sizes = {
            "resources": node.resources | pool,
            "min_workers": math.ceil(sum(_share(model, node) * model.fewest for model in models)),
            "max_workers": math.ceil(sum(_share(model, node) * model.most for model in models)),
        }
        return node.model_copy(update=sizes)

    @model_validator(mode="after")
    def _check(self) -> Self:
        extra: dict[str, Any] = self.model_extra or {}
        if taken := [key for key in _WRITTEN_BY_US if extra.get(key)]:
            raise ValueError(f"remove {taken[0]}: Lockstep installs and starts Ray itself")
        if not self.is_cloud:
            if not self.provider.head_ip or self.provider.worker_ips is None:
                raise ValueError("the provider needs head_ip and worker_ips")
        elif self.head_node_type not in (self.available_node_types or {}):
            raise ValueError("head_node_type must be one of available_node_types")
        elif any(
            part.model_fields_set & {"min_workers", "max_workers"}
            for part in list[BaseModel]([self, *self.worker_types.values()])
        ):
            raise ValueError("remove min_workers and max_workers: they follow from the replicas")
        return self


def _share(groups: Groups, node: NodeType) -> Fraction:
    """The nodes that one group takes up. Room too small for another counts as taken."""
    config, room = groups.config, node.room_for(groups.config)
    if config.world_size <= room:
        return Fraction(1, room // config.world_size)
    if (stages := config.pipeline_parallel_size) == 1:
        return Fraction(config.world_size, room)
    # A stage that is larger than this node rules it out.
    return Fraction(stages, room // config.tensor_parallel_size or 1)
