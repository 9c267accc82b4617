"""Serve models, on a Ray of its own or on a running Ray cluster."""

import argparse
import http.client
import logging
import os
import signal
import socket
import time
from contextlib import closing, suppress

from lockstep.cli.settings import add_settings, read_settings
from lockstep.cluster.local import local_ray, private_environment
from lockstep.deployments.config import ServerConfig
from lockstep.deployments.keys import KEY_VARIABLE
from lockstep.engine.devices.discovery import count_gpus, with_device
from lockstep.engine.errors import StartupError

logger = logging.getLogger(__name__)

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_HEALTH_TIMEOUT_S = 120


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_settings(parser)
    parser.add_argument(
        "--address", help="deploy to the Ray cluster at this address, or `auto`, and then exit"
    )
    parser.add_argument(
        "--wait-for-nodes",
        type=int,
        default=0,
        metavar="SECONDS",
        help="with --address, how long an autoscaler has to supply missing nodes (default: 0)",
    )
    parser.add_argument("--trust-remote-code", action="store_true", help=argparse.SUPPRESS)


def run(options: argparse.Namespace) -> None:
    config = read_settings(options)
    os.environ.pop(KEY_VARIABLE, None)  # Ray's processes get only the digests
    if options.trust_remote_code:
        logger.warning("--trust-remote-code has no effect: no code in a checkpoint is ever run")
    if options.address:
        deploy(config, options.address, options.wait_for_nodes)
    elif options.wait_for_nodes:
        raise StartupError("--wait-for-nodes needs --address")
    else:
        _serve_here(config)


def _serve_here(config: ServerConfig) -> None:
    from lockstep.deployments.pinning import pin_files

    for port in filter(None, [config.port, config.grpc_port]):
        _require_free(config.host, port)
    gpus = count_gpus() if any(model.device != "cpu" for model in config.models) else 0
    models, ranks = [], {"cpu": 0, "cuda": 0}
    for model in config.models:
        logger.info("Reading %s", model.model)
        most = model.most_replicas * model.tensor_parallel_size
        models.append(pin_files(with_device(model, ranks["cuda"] + most, gpus)))
        ranks[models[-1].device] += most

    logger.info("Starting Ray")
    _stop_on_signals()
    with suppress(KeyboardInterrupt), private_environment(), local_ray(ranks["cpu"], gpus):
        _stop_on_signals()  # Ray has put in a handler of its own
        _roll_out(config.model_copy(update={"models": models}))
        while True:
            signal.pause()
    logger.info("Stopped")


def deploy(config: ServerConfig, address: str, wait_for_nodes_s: int) -> None:
    from lockstep.cluster.remote import connected_to
    from lockstep.deployments.application import on_this_cluster
    from lockstep.deployments.pinning import pin_revision

    pinned = list(map(pin_revision, config.models))
    with connected_to(address):
        models = list(map(on_this_cluster, pinned))
        _roll_out(config.model_copy(update={"models": models}), wait_for_nodes_s)


def _roll_out(config: ServerConfig, wait_for_nodes_s: int = 0) -> None:
    from lockstep.deployments.rollout import roll_out

    logging.getLogger("ray.serve").disabled = True  # it would repeat our progress lines
    for model in config.models:
        count, size = max(1, model.fewest_replicas), model.tensor_parallel_size
        logger.info("Loading %s: %d replica(s) of %d rank(s)", model.name, count, size)
    roll_out(config, wait_for_nodes_s)
    deadline = time.monotonic() + _HEALTH_TIMEOUT_S
    while not _is_healthy(config):
        if time.monotonic() > deadline:
            raise StartupError(f"the models have loaded, but {config.url}/health does not say so")
        time.sleep(0.1)
    logger.info("Serving %s at %s/v1", ", ".join(each.name for each in config.models), config.url)


def _require_free(host: str, port: int) -> None:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        socket.create_server((host, port), family=family).close()
    except OSError as error:
        cause = str(error.strerror).partition(" (while")[0]
        raise StartupError(f"cannot listen on port {port} of {host}: {cause}") from error


def _is_healthy(config: ServerConfig) -> bool:
    with (
        suppress(OSError),
        closing(http.client.HTTPConnection(config.host, config.port, timeout=10)) as connection,
    ):
        connection.request("GET", "/health")
        return connection.getresponse().status == 200
    return False


def _stop_on_signals() -> None:
    def stop(*_: object) -> None:
        for number in _STOP_SIGNALS:  # a second one must not cut the clean-up short
            signal.signal(number, signal.SIG_IGN)
        raise KeyboardInterrupt

    for number in _STOP_SIGNALS:
        under_nohup = number == signal.SIGHUP and signal.getsignal(number) == signal.SIG_IGN
        if not under_nohup:
            signal.signal(number, stop)
