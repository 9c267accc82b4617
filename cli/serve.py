"""Serve a model over the OpenAI API, on a Ray of its own."""

import argparse
import http.client
import logging
import signal
import socket
import time
from contextlib import closing, suppress

from lockstep.cli.flags import add_flags, read_flags
from lockstep.cluster.local import local_ray, private_environment
from lockstep.deployments.config import HttpConfig, ModelConfig
from lockstep.engine.devices.discovery import count_gpus, with_device
from lockstep.engine.errors import StartupError

logger = logging.getLogger(__name__)

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_flags(parser, HttpConfig)
    add_flags(parser, ModelConfig)
    parser.add_argument("--trust-remote-code", action="store_true", help=argparse.SUPPRESS)


def run(options: argparse.Namespace) -> None:
    address, model = read_flags(options, HttpConfig), read_flags(options, ModelConfig)
    if options.trust_remote_code:
        logger.warning("--trust-remote-code has no effect: no code in a checkpoint is ever run")
    _require_free(address)
    ranks = model.replicas * model.tensor_parallel_size
    gpus = 0 if model.device == "cpu" else count_gpus()
    model = _fetch_and_check(with_device(model, ranks, gpus))
    logger.info("Starting Ray")
    _stop_on_signals()
    with suppress(KeyboardInterrupt), private_environment(), local_ray(ranks, gpus):
        from lockstep.deployments.application import deploy

        logging.getLogger("ray.serve").disabled = True  # it would repeat our progress lines
        _stop_on_signals()  # Ray has put in a handler of its own
        logger.info(
            "Loading %d replica(s) of %d rank(s)", model.replicas, model.tensor_parallel_size
        )
        deploy([model], address)
        while not _is_healthy(address):
            time.sleep(0.1)
        logger.info("Serving %s at %s/v1", model.name, address.url)
        while True:
            signal.pause()
    logger.info("Stopped")


def _fetch_and_check(model: ModelConfig) -> ModelConfig:
    """Pin the model to one folder, and find what faults can be found before Ray starts."""
    from lockstep.deployments.prompts import Prompter
    from lockstep.engine.checkpoint.locate import locate
    from lockstep.engine.memory import context_length

    logger.info("Reading %s", model.model)
    folder = locate(model.model, model.revision, weights=model.load_format != "dummy")
    template = model.chat_template and model.chat_template.expanduser().absolute()
    pinned = {"model": str(folder), "revision": None, "served_model_name": model.name}
    model = model.model_copy(update=pinned | {"chat_template": template})
    checkpoint = Prompter(model).checkpoint
    context_length(model, checkpoint.spec.context_length)
    if model.load_format != "dummy":
        checkpoint.format.weight_files()
    return model.model_copy(update={"tokenizer": str(checkpoint.tokenizer_file)})


def _require_free(address: HttpConfig) -> None:
    family = socket.AF_INET6 if ":" in address.host else socket.AF_INET
    try:
        socket.create_server((address.host, address.port), family=family).close()
    except OSError as error:
        cause = str(error.strerror).partition(" (while")[0]
        raise StartupError(f"cannot listen on {address.url}: {cause}") from error


def _is_healthy(address: HttpConfig) -> bool:
    with (
        suppress(OSError),
        closing(http.client.HTTPConnection(address.host, address.port)) as connection,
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
