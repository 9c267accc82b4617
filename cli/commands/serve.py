"""Serve models, on a Ray of its own or on a running Ray cluster."""

import argparse
import logging
import os
import signal
import threading
import time
from contextlib import closing, suppress

from lockstep.cli.commands.deploying import deploy, dry_run, naming, put_in_service
from lockstep.cli.settings.server import add_settings, adopt_settings
from lockstep.cluster.launch.local import local_ray, private_environment
from lockstep.deployments.config import ServerConfig
from lockstep.deployments.frontend.key_file import read_key_file
from lockstep.deployments.frontend.keys import KEY_VARIABLE
from lockstep.deployments.http.shared_port import require_free
from lockstep.engine.devices.discovery import count_gpus, with_device
from lockstep.engine.errors import StartupError

logger = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_settings(parser)
    parser.add_argument(
        "--address",
        help="deploy to the Ray cluster at this address, or `auto`, and then exit. "
        "With --config, the models that the file leaves out are removed",
    )
    parser.add_argument(
        "--wait-for-nodes",
        type=int,
        default=0,
        metavar="SECONDS",
        help="with --address, how long an autoscaler has to supply missing nodes (default: 0)",
    )
    parser.add_argument(
        "--dry-run",
        action="store_true",
        help="with --address, print what would be added, replaced and removed, and change nothing",
    )


def run(options: argparse.Namespace) -> None:
    config = adopt_settings(options)
    os.environ.pop(KEY_VARIABLE, None)  # Ray's processes get only the digests
    wait_s, prune = options.wait_for_nodes, bool(options.config)
    if not options.address:
        _require_no_cluster_settings(options, config)
        _serve_here(config)
    elif options.dry_run:
        print(*dry_run(config, options.address, wait_s, prune), sep="\n")
    else:
        deploy(config, options.address, wait_s, prune)


def _require_no_cluster_settings(options: argparse.Namespace, config: ServerConfig) -> None:
    given = {
        "--wait-for-nodes": options.wait_for_nodes,
        "--dry-run": options.dry_run,
        "worker_pool": any(model.worker_pool for model in config.models),
    }
    if names := [name for name, value in given.items() if value]:
        raise StartupError(f"{names[0]} needs --address")


def _serve_here(config: ServerConfig) -> None:
    from lockstep.deployments.serve.pinning import pin_files, read_ahead

    if config.api_keys_file:
        read_key_file(config.api_keys_file)
    for port in filter(None, [config.port, config.grpc_port]):
        require_free(config.host, port)
    gpus = count_gpus() if any(model.device != "cpu" for model in config.models) else 0
    models, ranks = [], {"cpu": 0, "cuda": 0}
    for model in config.models:
        logger.info("Reading %s", model.model)
        most = model.most_ranks
        with naming(model, config):
            models.append(pin_files(with_device(model, ranks["cuda"] + most, gpus)))
        ranks[models[-1].device] += most

    threading.Thread(target=read_ahead, args=[models], daemon=True).start()
    logger.info("Starting Ray")
    _stop_on_signals()
    replicas = sum(pool.fewest for model in models for pool in model.pools(model.fewest_replicas))
    serve_actors = 1 + config.gateways + replicas  # the first is the controller
    with (
        suppress(KeyboardInterrupt),
        private_environment(),
        local_ray(ranks["cpu"], gpus, serve_actors) as ray,
    ):
        _stop_on_signals()  # Ray has put in a handler of its own
        from lockstep.deployments.serve.gateway import share_port

        with closing(share_port(config)):  # so callers wait while a lost gateway is replaced
            put_in_service(config.model_copy(update={"models": models}))
            with suppress(KeyboardInterrupt):
                while True:
                    signal.pause()
        ray.require_working()
        _drain(max(model.drain_timeout for model in models))
    logger.info("Stopped")


def _drain(timeout_s: float) -> None:
    from lockstep.deployments.serve.rollout import has_gateways, start_draining_gateways

    deadline = time.monotonic() + timeout_s
    _stop_on_signals()
    logger.info("Finishing the calls in hand, for up to %g s. A second signal cuts them", timeout_s)
    start_draining_gateways()
    while time.monotonic() < deadline and has_gateways():
        time.sleep(0.1)
    _ignore_signals()


def _ignore_signals() -> None:
    """Keeps signals from cutting the clean-up short. Not `SIG_IGN`, by which `nohup` is known."""
    for number in _stop_signals():
        signal.signal(number, lambda *_: None)


def _stop_on_signals() -> None:
    def stop(*_: object) -> None:
        _ignore_signals()
        raise KeyboardInterrupt

    for number in _stop_signals():
        signal.signal(number, stop)


def _stop_signals() -> list[signal.Signals]:
    under_nohup = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
    return [signal.SIGINT, signal.SIGTERM, *([] if under_nohup else [signal.SIGHUP])]
