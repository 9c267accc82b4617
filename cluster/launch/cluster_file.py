"""A file for `ray up`: the parts that we read, and the workers that the models need of it."""

import math
from collections.abc import Sequence
from fractions import Fraction
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator

from lockstep.cluster.replica.needs import Groups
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

    def room_for(self, config: EngineConfig) -> int:
        """How many of these ranks one such machine holds."""
        if config.device == "cuda":
            return int(self.resources.get("GPU", 0))
        return int(self.resources.get("CPU", 0)) // (config.threads or 1)


class ClusterFile(_Part):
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
        """One type of worker for GPU ranks and one for CPU ranks, so that all groups match."""
        assert self.available_node_types and self.head_node_type
        workers = dict(
            self._worker_type(alike)
            for device in ("cuda", "cpu")
            if (alike := [each for each in models if each.config.device == device])
        )
        head = {self.head_node_type: self.available_node_types[self.head_node_type]}
        most = sum(each.max_workers or 0 for each in workers.values())
        return self.model_copy(update={"available_node_types": head | workers, "max_workers": most})

    def worker_for(self, config: EngineConfig) -> NodeType:
        """The type of worker that holds these ranks, once the file is fitted."""
        on_gpus = config.device == "cuda"
        return next(each for each in self.worker_types.values() if each.has_gpus == on_gpus)

    def _worker_type(self, models: Sequence[Groups]) -> tuple[str, NodeType]:
        """The smallest that holds every group whole, or failing that, the largest."""
        on_gpus = models[0].config.device == "cuda"
        usable = [
            (name, each)
            for name, each in self.worker_types.items()
            if each.has_gpus == on_gpus and all(each.room_for(model.config) for model in models)
        ]
        if not usable:
            need = "a GPU" if on_gpus else "enough CPUs and no GPU"
            raise StartupError(f"{models[0].config.model} needs a worker type with {need}")
        usable.sort(key=lambda named: named[1].resources["GPU" if on_gpus else "CPU"])
        roomy = (named for named in usable if all(_share(model, named[1]) <= 1 for model in models))
        name, node = next(roomy, usable[-1])
        for config in (each.config for each in models if each.config.pipeline_parallel_size > 1):
            if (room := node.room_for(config)) < config.tensor_parallel_size:
                raise StartupError(
                    f"a stage of {config.model} needs {config.tensor_parallel_size} ranks on one "
                    f"node, and {name} holds {room}: --tp {room} with a higher --pp would fit"
                )
        counts = {
            "min_workers": math.ceil(sum(_share(model, node) * model.fewest for model in models)),
            "max_workers": math.ceil(sum(_share(model, node) * model.most for model in models)),
        }
        return name, node.model_copy(update=counts)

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
