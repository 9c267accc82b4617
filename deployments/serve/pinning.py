"""Fixes a model's files once, so that every group loads the same ones whenever it starts."""

import logging
import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from lockstep.deployments.config import ModelConfig
from lockstep.deployments.routing.input_processor import InputProcessor
from lockstep.engine.checkpoint.draft import open_draft
from lockstep.engine.checkpoint.locate import locate, tokenizer_folder, with_weights
from lockstep.engine.checkpoint.metadata import Checkpoint, detect_format
from lockstep.engine.checkpoint.peft_config import PeftConfig, adapter_files, locate_adapter
from lockstep.engine.devices import host
from lockstep.engine.errors import StartupError
from lockstep.engine.loading.precision import Precision
from lockstep.engine.worker.memory import context_length

logger = logging.getLogger(__name__)


def pin_revision(config: ModelConfig) -> ModelConfig:
    """Fixes the commit that a cluster's nodes will fetch, and checks all but the weights."""
    folder = locate(config.model, config.revision, weights=False)
    pinned = {"model": str(folder)} if _is_here(config.model) else {"revision": folder.name}
    if name := config.tokenizer:
        if _is_here(name):
            pinned["tokenizer"] = str(Path(name).expanduser().absolute())
        elif "@" not in name:
            pinned["tokenizer"] = f"{name}@{tokenizer_folder(name).name}"
    if config.draft_model:
        draft_folder = _locate_draft(config.draft_model)
        if _is_here(config.draft_model):
            pinned["draft_model"] = str(draft_folder)
    config = _with(config, pinned).model_copy(update={"lora_modules": _adapters(config, False)})
    _check(config)
    return config


def pin_files(config: ModelConfig) -> ModelConfig:
    """Checks a model and fetches its weights to this machine, so no later process needs the hub."""
    folders = {"model": locate(config.model, config.revision, weights=False)}
    if config.draft_model:
        folders["draft_model"] = _locate_draft(config.draft_model)
    tokenizer_file = _check(_at(config, folders)).tokenizer_file
    if config.load_format != "dummy":
        folders = {key: with_weights(getattr(config, key), each) for key, each in folders.items()}
        for folder in folders.values():
            detect_format(folder).weight_files()
    return _at(config, folders).model_copy(
        update={"tokenizer": str(tokenizer_file), "lora_modules": _adapters(config, True)}
    )


def read_ahead(models: list[ModelConfig]) -> None:
    """Reads pinned weights into the system's cache, as far as they take half of the free memory."""
    room = host.memory().free_bytes // 2
    with (
        suppress(OSError, StartupError),
        Path(os.devnull).open("wb") as nowhere,
    ):  # loading will tell
        for model in (each for each in models if each.load_format != "dummy"):
            for path in detect_format(Path(model.model)).weight_files():
                if (room := room - path.stat().st_size) < 0:
                    return
                with path.open("rb") as file:
                    while os.sendfile(nowhere.fileno(), file.fileno(), None, 2**30):
                        pass


def _adapters(config: ModelConfig, as_folders: bool) -> dict[str, str]:
    """Each as a folder, or for other machines, a hub name at a commit. Its config is checked."""
    pinned = {}
    for name, source in config.lora_modules.items():
        try:
            adapter_files(folder := locate_adapter(source))
            PeftConfig.read(folder)
        except StartupError as error:
            raise StartupError(f"the adapter {name} ({source}): {error}") from error
        is_folder = as_folders or _is_here(source)
        pinned[name] = str(folder) if is_folder else f"{source.partition('@')[0]}@{folder.name}"
    return pinned


def _at(config: ModelConfig, folders: dict[str, Path]) -> ModelConfig:
    return _with(config, {key: str(each) for key, each in folders.items()} | {"revision": None})


def _with(config: ModelConfig, pinned: Mapping[str, str | None]) -> ModelConfig:
    template = config.chat_template and config.chat_template.expanduser().absolute()
    return config.model_copy(
        update={**pinned, "served_model_name": config.name, "chat_template": template}
    )


def _check(config: ModelConfig) -> Checkpoint:
    input_processor = InputProcessor(config)
    checkpoint = input_processor.checkpoint
    context_length(config, checkpoint.spec)
    Precision.of(config.quantization, checkpoint.quantisation)
    open_draft(config, checkpoint)
    if input_processor.defaults:
        settings = ", ".join(f"{name} {value}" for name, value in input_processor.defaults.items())
        logger.info("%s samples with %s, unless a request says otherwise", config.name, settings)
    return checkpoint


def _locate_draft(model: str) -> Path:
    try:
        return locate(model, weights=False)
    except StartupError as error:
        raise StartupError(f"--draft-model: {error}") from error


def _is_here(name: str) -> bool:
    return Path(name).expanduser().exists()
