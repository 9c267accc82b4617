"""A server for a command to use: the one at a URL, or one that is started for a model."""

import argparse
import json
import logging
import re
import secrets
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from lockstep.cli.client.child import Child, child, free_port
from lockstep.cli.client.endpoint import Endpoint
from lockstep.cli.settings.flags import add_flags, flag_name, given_flags
from lockstep.deployments.config import ModelConfig
from lockstep.deployments.frontend.keys import KEY_VARIABLE
from lockstep.engine.errors import LockstepError

logger = logging.getLogger(__name__)

DEFAULT_URL = "http://127.0.0.1:8000"
TARGET_HELP = f"a model to start, or a running server (default: {DEFAULT_URL})"

_URL = re.compile(r"\w+://.*|(\[[\da-fA-F:]+\]|[\w.-]+):\d+(/.*)?")


def add_target_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--model", metavar="NAME", help="the model to ask a server for (default: its first)")
    add("--api-key", metavar="KEY", help=f"a server's key (default: the first in ${KEY_VARIABLE})")
    add_flags(parser, ModelConfig, unlisted=True)
    parser.epilog = "With a MODEL, the model flags of `lockstep serve`, such as --tp, work too."


def is_url(target: str) -> bool:
    return bool(_URL.fullmatch(target))


def model_settings(options: argparse.Namespace, targets: list[str]) -> dict[str, Any]:
    """The flags of `lockstep serve` that were given. Refuses those that no target would use."""
    settings = given_flags(options, ModelConfig)
    settings.pop("model", None)
    if settings and all(map(is_url, targets)):
        flag = flag_name(next(iter(settings)))
        raise LockstepError(f"{flag} is for starting a MODEL: a running server cannot take it")
    if (options.model or options.api_key) and not any(map(is_url, targets)):
        flag = "--model" if options.model else "--api-key"
        raise LockstepError(f"{flag} is for a running server, not for a MODEL")
    return settings


@contextmanager
def endpoint_for(target: str, options: argparse.Namespace) -> Iterator[Endpoint]:
    settings = model_settings(options, [target])
    if is_url(target):
        yield connect(target, options.model, options.api_key)
    else:
        with private_server(target, settings) as (endpoint, _):
            yield endpoint


def connect(url: str, model: str | None, api_key: str | None) -> Endpoint:
    endpoint = Endpoint.at(url, api_key)
    return replace(endpoint, model=model or endpoint.first_model())


@contextmanager
def private_server(model: str, settings: dict[str, Any]) -> Iterator[tuple[Endpoint, Child]]:
    """`lockstep serve`, on a free port of loopback and behind a fresh key."""
    port, key = free_port(), secrets.token_hex(16)
    command = [sys.executable, "-P", "-m", "lockstep.cli", "serve", f"--model={model}"]
    command += [f"--port={port}", *(_as_flag(*setting) for setting in settings.items())]
    with child("lockstep serve", command, {KEY_VARIABLE: key}) as server:
        logger.info("Starting %s; its log is %s", model, server.log)
        yield when_healthy(server, port, key), server


def when_healthy(server: Child, port: int, key: str) -> Endpoint:
    """A starting server's endpoint. There is no deadline: a model may take hours to fetch."""
    url = f"http://127.0.0.1:{port}"
    if not Endpoint(url).poll("/health", while_=lambda: server.keeper.poll() is None):
        raise server.failure()
    return connect(url, None, key)


def _as_flag(name: str, value: Any) -> str:
    if isinstance(value, bool):
        return flag_name(name if value else f"no_{name}")
    return f"{flag_name(name)}={value if isinstance(value, str) else json.dumps(value)}"
