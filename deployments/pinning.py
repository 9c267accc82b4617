"""Fixes a model's files once, so that every group loads the same ones whenever it starts."""

from pathlib import Path

from lockstep.deployments.config import ModelConfig
from lockstep.deployments.prompts import Prompter
from lockstep.engine.checkpoint.locate import locate
from lockstep.engine.memory import context_length


def pin_revision(config: ModelConfig) -> ModelConfig:
    """For a cluster, whose nodes each fetch the commit. Finds what faults need no weights."""
    pinned: dict[str, object] = {"served_model_name": config.name}
    folder = locate(config.model, config.revision, weights=False)
    pinned |= {"model": str(folder)} if _is_here(config.model) else {"revision": folder.name}
    if name := config.tokenizer:
        if _is_here(name):
            pinned["tokenizer"] = str(Path(name).expanduser().absolute())
        elif "@" not in name:
            pinned["tokenizer"] = f"{name}@{locate(name, weights=False).name}"
    if config.draft_model and _is_here(config.draft_model):
        pinned["draft_model"] = str(locate(config.draft_model))
    if config.chat_template:
        pinned["chat_template"] = config.chat_template.expanduser().absolute()
    config = config.model_copy(update=pinned)
    context_length(config, Prompter(config).checkpoint.spec.context_length)
    return config


def pin_files(config: ModelConfig) -> ModelConfig:
    """For one machine: fetch the weights now, so that no later process needs the hub."""
    has_weights = config.load_format != "dummy"
    folder = locate(config.model, config.revision, weights=has_weights)
    template = config.chat_template and config.chat_template.expanduser().absolute()
    pinned = {"model": str(folder), "revision": None, "served_model_name": config.name}
    if config.draft_model:
        pinned["draft_model"] = str(locate(config.draft_model, weights=has_weights))
    config = config.model_copy(update=pinned | {"chat_template": template})
    checkpoint = Prompter(config).checkpoint
    context_length(config, checkpoint.spec.context_length)
    if has_weights:
        checkpoint.format.weight_files()
    return config.model_copy(update={"tokenizer": str(checkpoint.tokenizer_file)})


def _is_here(name: str) -> bool:
    return Path(name).expanduser().exists()
