"""Print a file for `ray up` that starts a cluster and serves these models on it."""

import argparse
import math
from pathlib import Path
from typing import Any

import yaml
from pydantic import ValidationError

from lockstep.cli.settings.server import add_settings, read_settings
from lockstep.cluster.launch.cluster_file import ClusterFile, NodeType
from lockstep.cluster.launch.ray_up import Launch
from lockstep.cluster.replica.needs import Groups
from lockstep.deployments.config import ModelConfig
from lockstep.deployments.frontend.key_file import read_key_file
from lockstep.deployments.yaml_files import read_yaml_file
from lockstep.engine.devices.discovery import with_device
from lockstep.engine.errors import StartupError, invalid_file

_PLACEHOLDER = "CHANGE-ME"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--cluster",
        type=Path,
        required=True,
        metavar="FILE",
        help="the machines: your copy of a file that `lockstep examples` lists under ray/",
    )
    add(
        "--package",
        required=True,
        metavar="SOURCE",
        help="Lockstep, for the nodes to install: a git+https:// URL, an sdist or a wheel",
    )
    add(
        "--timeout",
        type=int,
        default=1800,
        metavar="SECONDS",
        help="how long `ray up` waits for the workers (default: %(default)s)",
    )
    add_settings(parser)


def run(options: argparse.Namespace) -> None:
    if options.timeout < 1:
        raise StartupError("--timeout must be at least 1")
    config = read_settings(options)
    cluster = _read_cluster(options.cluster)
    models = config.models
    if cluster.is_cloud:
        models = _placed(models, cluster)
        groups = _groups_of(models)
        cluster = cluster.fitted_to(groups)
        workers = [cluster.worker_types[cluster.type_for(it.groups(1), groups)] for it in models]
        models = [_suited_to(*pair, models) for pair in zip(workers, models, strict=True)]
    elif any(each.worker_pool for each in models):
        raise StartupError("worker_pool names a type of node, and only a cloud has those")

    launch = Launch(cluster)
    config = config.model_copy(update={"models": [_for_nodes(each, launch) for each in models]})
    if config.api_keys_file:
        read_key_file(config.api_keys_file)
        config = config.model_copy(
            update={"api_keys_file": Path(launch.ship(config.api_keys_file))}
        )
    serving_config = _dump(config.stored())
    print(_dump(launch.contents(options.package, serving_config, options.timeout)), end="")


def _read_cluster(path: Path) -> ClusterFile:
    stored = read_yaml_file(path)
    for line in _dump(stored).splitlines():
        if _PLACEHOLDER in line:
            raise StartupError(f"{path} still says `{line.strip()}`")
    try:
        return ClusterFile.model_validate(stored)
    except ValidationError as error:
        raise invalid_file(path, error) from error


def _groups_of(models: list[ModelConfig]) -> list[Groups]:
    return [it for each in models for it in each.pools(each.fewest_replicas)]


def _placed(models: list[ModelConfig], cluster: ClusterFile) -> list[ModelConfig]:
    """Gives each a device. If one is pinned to a pool, all are, or they could take its room."""

    def has_gpus(model: ModelConfig) -> bool:
        types = cluster.worker_types.items()
        return any(it.has_gpus for name, it in types if model.worker_pool in (None, name))

    models = [with_device(each, 1, has_gpus(each) or each.device == "cuda") for each in models]
    if not any(each.worker_pool for each in models):
        return models
    groups = _groups_of(models)
    return [
        each.model_copy(update={"worker_pool": cluster.type_for(each.groups(1), groups)})
        for each in models
    ]


def _suited_to(worker: NodeType, model: ModelConfig, models: list[ModelConfig]) -> ModelConfig:
    """Settles what would otherwise depend on which nodes have joined when it is deployed."""
    settled: dict[str, Any] = {}
    if model.span_nodes == "auto":
        fits = all(it.config.world_size <= worker.room_for(model) for it in model.pools(1))
        settled["span_nodes"] = "never" if fits else "allow"
    on_cpus = [each for each in models if each.device == "cpu"]
    if model.device == "cpu" and not any(each.threads for each in on_cpus):
        ranks = sum(each.most_ranks for each in on_cpus)
        settled["threads"] = max(1, worker.room_for(model) // ranks)
    return model.model_copy(update=settled)


def _for_nodes(model: ModelConfig, launch: Launch) -> ModelConfig:
    """The model with the paths that its files will have on the nodes.

    Single files are copied to the nodes. Folders may be huge, and must be there already.
    """
    from lockstep.engine.chat.built_in import format_names

    shipped: dict[str, Any] = {}
    template = model.chat_template
    if template and (template.is_file() or str(template) not in format_names()):
        shipped["chat_template"] = Path(launch.ship(template))
    if model.tokenizer and Path(model.tokenizer).expanduser().is_file():
        shipped["tokenizer"] = launch.ship(Path(model.tokenizer))
    for name in filter(
        None, [model.model, model.tokenizer, model.draft_model, *model.lora_modules.values()]
    ):
        if not name.startswith(("/", "~")) and Path(name).is_dir():
            raise StartupError(
                f"{name} is a folder here, and is not copied: give its absolute path on the nodes"
            )
    return model.model_copy(update=shipped)


class _Dumper(yaml.SafeDumper):
    """Writes text of several lines as a block."""

    def represent_str(self, data: str) -> yaml.ScalarNode:
        return self.represent_scalar("tag:yaml.org,2002:str", data, "|" if "\n" in data else None)


_Dumper.add_representer(str, _Dumper.represent_str)


def _dump(value: Any) -> str:
    return yaml.dump(value, Dumper=_Dumper, sort_keys=False, width=math.inf)
