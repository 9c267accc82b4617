"""A server's settings, from a YAML file and from flags, which take precedence."""

import argparse
import ipaddress
import logging
import re
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from lockstep.cli.config_file import read_config_file
from lockstep.cli.flags import add_flags, flag_name, given_flags
from lockstep.deployments.config import GatewayConfig, ModelConfig, ServerConfig
from lockstep.deployments.keys import KEY_VARIABLE, digests_from_environment, digests_of
from lockstep.engine.errors import StartupError, first_problem

logger = logging.getLogger(__name__)


def add_settings(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--config", type=Path, metavar="FILE", help="a YAML file of settings")
    parser.add_argument(
        "--api-key",
        action="append",
        default=[],
        metavar="KEY",
        help=f"a key that callers must send; repeat it for several. Safer in ${KEY_VARIABLE}",
    )
    add_flags(parser, GatewayConfig)
    add_flags(parser, ModelConfig)


def read_settings(options: argparse.Namespace) -> ServerConfig:
    stored = read_config_file(options.config) if options.config else {}
    server_flags, model_flags = (
        given_flags(options, each) for each in (GatewayConfig, ModelConfig)
    )
    is_flat = "models" not in stored  # as with flags, one model's settings stand by the server's
    if is_flat:
        model = {
            key: stored.pop(key) for key in list(stored) if key not in ServerConfig.model_fields
        }
        if not model and "model" not in model_flags:
            raise StartupError("name a MODEL, or a --config file that names one")
        stored["models"] = [model]
    if model_flags:
        stored["models"] = [_only_model(stored["models"], model_flags) | model_flags]
    try:
        config = ServerConfig.model_validate(stored | server_flags)
    except ValidationError as error:
        path, problem = first_problem(error)
        within_model = re.sub(r"^models\[0\]\.?", "", path)
        if (name := within_model.partition(".")[0]) in server_flags | model_flags:
            raise StartupError(f"{flag_name(name)}: {problem}") from error
        place = filter(None, [options.config, within_model if is_flat else path, problem])
        raise StartupError(": ".join(map(str, place))) from error
    if keys := digests_of(options.api_key, "--api-key") + digests_from_environment():
        digests = sorted({*config.api_key_sha256, *keys})
        config = config.model_copy(update={"api_key_sha256": digests})
    if not config.api_key_sha256 and not _is_loopback(config.host):
        logger.warning(
            "Anyone who can reach %s can use this server: set $%s", config.url, KEY_VARIABLE
        )
    return config


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def _only_model(models: Any, flags: dict[str, Any]) -> dict[str, Any]:
    match models:
        case [dict() as model]:
            return model
    raise StartupError(
        f"{flag_name(next(iter(flags)))} can go only with a file that lists one model: "
        "set it in the file"
    )
