"""A server's settings, from a YAML file and from flags, which take precedence."""

import argparse
import logging
import os
import re
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from lockstep.cli.settings.config_file import read_config_file
from lockstep.cli.settings.flags import (
    add_flags,
    add_vllm_flags,
    flag_name,
    given_flags,
    given_vllm_flags,
)
from lockstep.deployments.config import (
    AUTOSCALING,
    VERSION,
    GatewayConfig,
    ModelConfig,
    ServerConfig,
)
from lockstep.deployments.frontend.keys import KEY_VARIABLE, digests_from_environment, digests_of
from lockstep.engine.errors import StartupError, first_problem
from lockstep.engine.logs import configure_logs, deferring_logs
from lockstep.engine.vllm_settings import translated

logger = logging.getLogger(__name__)

_HUB_NAME = re.compile(r"[\w.-]+/[\w.-]+")


def add_settings(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--config", type=Path, metavar="FILE", help="a YAML file of settings")
    add(
        "--api-key",
        action="append",
        nargs="+",
        default=[],
        metavar="KEY",
        help=f"keys, of which callers must send one. Safer in ${KEY_VARIABLE}",
    )
    add("--no-api-key", action="store_true", help="serve anyone who can reach --host, with no key")
    add_flags(parser, GatewayConfig)
    add_flags(parser, ModelConfig, several=("served_model_name", "allowed_media_domains"))
    add_vllm_flags(parser)


def read_settings(options: argparse.Namespace) -> ServerConfig:
    server_flags, model_flags = (
        given_flags(options, each) for each in (GatewayConfig, ModelConfig)
    )
    keys = [key for words in options.api_key for key in words]
    if "model" not in model_flags and (model := _model_after_keys(options)):
        keys.remove(model)
        model_flags["model"] = model
    names = model_flags.get("served_model_name", [])
    if "model" not in model_flags and _ends_with_model(names, options):
        model_flags["model"] = names.pop()
    adapters = model_flags.get("lora_modules", [])
    if (
        "model" not in model_flags
        and adapters[1:]
        and isinstance(adapters[-1], str)
        and "=" not in adapters[-1]
    ):
        model_flags["model"] = adapters.pop()
    model_flags = translated(model_flags | given_vllm_flags(options))
    name = model_flags.get("model", "")
    if name.lower().endswith((".yaml", ".yml")) and not _is_folder(name):
        raise StartupError(f"{name} is not a MODEL: for a file of settings, use --config {name}")
    config = _merged(options.config, server_flags, model_flags)
    return _with_keys(config, digests_of(keys, "--api-key"), options.no_api_key)


def adopt_settings(options: argparse.Namespace) -> ServerConfig:
    """Reads the settings, and has this process log as they say."""
    with deferring_logs():
        config = read_settings(options)
        configure_logs(config.log_level, config.log_format)
    if config.log_format == "json":
        from huggingface_hub.utils.tqdm import disable_progress_bars

        disable_progress_bars()
    return config


def _model_after_keys(options: argparse.Namespace) -> str | None:
    """The MODEL of `--api-key KEY MODEL`, which argparse takes for a second key."""
    lasts: list[str] = [words[-1] for words in options.api_key if len(words) > 1]
    for last in lasts:
        if _is_folder(last):
            return last
        if _HUB_NAME.fullmatch(last):
            if options.config:
                raise StartupError(
                    "the last word after --api-key may be a key or a MODEL: "
                    "put a MODEL first, or repeat --api-key for each key"
                )
            return last
    return None


def _ends_with_model(names: list[str], options: argparse.Namespace) -> bool:
    """Whether they are `--served-model-name NAME MODEL`, which argparse takes for two names."""
    if len(names) < 2 or not options.config or _is_folder(names[-1]):
        return len(names) > 1
    raise StartupError(
        "the last word after --served-model-name may be a name or a MODEL: "
        "put a MODEL first, or give the other names as --model-aliases"
    )


def _is_folder(name: str) -> bool:
    """Whether it names a folder. pathlib would raise for a very long name, and show it."""
    return os.path.isdir(os.path.expanduser(name))  # noqa: PTH111, PTH112


def _merged(
    file: Path | None, server_flags: dict[str, Any], model_flags: dict[str, Any]
) -> ServerConfig:
    stored: dict[str, Any] = read_config_file(file) if file else {"version": VERSION}
    shared = _shared_settings(file, stored.pop("settings", {}))
    is_flat = "models" not in stored  # as with flags, one model's settings stand by the server's
    if is_flat:
        model = {
            key: stored.pop(key) for key in list(stored) if key not in ServerConfig.model_fields
        }
        if not model and "model" not in model_flags:
            raise StartupError("name a MODEL, before any --api-key, or a --config that names one")
        stored["models"] = [model]
    if model_flags:
        _require_one_model(stored["models"], model_flags)
    if isinstance(models := stored["models"], list):
        stored["models"] = [
            _layered(shared, each, model_flags) if isinstance(each, dict) else each
            for each in models
        ]
    try:
        config = ServerConfig.model_validate(stored | server_flags)
    except ValidationError as error:
        path, problem = first_problem(error)
        within_model = re.sub(r"^models\[0\]\.?", "", path)
        if (name := re.split(r"[.\[]", within_model)[0]) in server_flags | model_flags:
            raise StartupError(f"{flag_name(name)}: {problem}") from error
        place = filter(None, [file, within_model if is_flat else path, problem])
        raise StartupError(": ".join(map(str, place))) from error
    if stored.get("version", 1) == 1 and any(
        "generation_config" not in each for each in stored["models"]
    ):
        logger.info(
            "%s is of version 1, which ignores the sampling settings in generation_config.json: "
            "`version: %d` takes them",
            file,
            VERSION,
        )
    return config


def _layered(
    shared: dict[str, Any], entry: dict[str, Any], flags: dict[str, Any]
) -> dict[str, Any]:
    """One model's settings. Its own way of counting replicas sets the shared way aside."""
    own = translated({name: value for name, value in entry.items() if value is not None}) | flags
    undone = set(entry)
    if "replicas" in own:
        undone |= {"max_replicas", *AUTOSCALING}
    if "max_replicas" in own:
        undone.add("replicas")
    return {name: value for name, value in shared.items() if name not in undone} | own


def _shared_settings(file: Path | None, given: Any) -> dict[str, Any]:
    """A file's `settings`, which each model takes unless its own entry says otherwise."""
    if not isinstance(given, dict) or "model" in given:
        raise StartupError(f"{file}: settings must be lines of `key: value`, and name no model")
    shared = translated(given)
    try:
        ModelConfig.model_validate(shared | {"model": "any"})
    except ValidationError as error:
        path, problem = first_problem(error)
        # What is wrong only in combination may be put right by each entry.
        if path or shared.keys() - ModelConfig.model_fields.keys():
            place = ".".join(filter(None, ["settings", path]))
            raise StartupError(f"{file}: {place}: {problem}") from error
    return shared


def _with_keys(config: ServerConfig, digests: list[str], wants_none: bool) -> ServerConfig:
    """Adds these keys and the environment's. Beyond loopback, having none must be asked for."""
    digests = sorted({*config.api_key_sha256, *digests, *digests_from_environment()})
    file = config.api_keys_file
    if (digests or file) and wants_none:
        raise StartupError(
            f"--no-api-key cannot go with keys, in --api-key, ${KEY_VARIABLE} or a file"
        )
    if wants_none:
        return config.model_copy(update={"api_key_sha256": [], "api_keys_file": None})
    if file and not str(file).startswith("~"):  # a gateway has its own working folder, and home
        config = config.model_copy(update={"api_keys_file": file.absolute()})
    if digests:
        return config.model_copy(update={"api_key_sha256": digests})
    if file:
        return config
    if not config.is_loopback and "api_key_sha256" not in config.model_fields_set:
        raise StartupError(
            f"anyone who can reach {config.url} could use this server: set ${KEY_VARIABLE}, "
            "or allow that with --no-api-key or, in a file, `api_key_sha256: []`"
        )
    return config


def _require_one_model(models: Any, flags: dict[str, Any]) -> None:
    if not (isinstance(models, list) and len(models) == 1):
        raise StartupError(
            f"{flag_name(next(iter(flags)))} can go only with a file that lists one model: "
            "set it in the file"
        )
