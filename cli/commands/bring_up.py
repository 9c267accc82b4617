"""On a head node: wait for the workers, deploy, and have each model answer. `ray up` runs this."""

import argparse
import asyncio
import logging
import secrets
import time
from typing import Any

from lockstep.cli.client.endpoint import Endpoint, require_success
from lockstep.cli.commands.deploying import deploy
from lockstep.cli.settings.server import add_settings, adopt_settings
from lockstep.deployments.config import ModelConfig
from lockstep.deployments.frontend.keys import digests_of
from lockstep.engine.errors import LockstepError, StartupError

logger = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--nodes", type=int, required=True, metavar="N", help="how many, counting the head")
    add("--timeout", type=int, required=True, metavar="SECONDS", help="how long they have to join")
    add_settings(parser)


def run(options: argparse.Namespace) -> None:
    config = adopt_settings(options)
    key = secrets.token_hex(32)  # the operator's are here only as digests; this one is then lost
    if config.api_key_sha256 or config.api_keys_file:
        digests = config.api_key_sha256 + digests_of([key], "")
        config = config.model_copy(update={"api_key_sha256": digests})

    deadline = time.monotonic() + options.timeout
    _await_nodes(options.nodes, deadline)
    deploy(config, "auto", max(0, round(deadline - time.monotonic())), prune=True)
    for model in config.models:
        asyncio.run(_require_answer(Endpoint(config.url, key), model))
        logger.info("%s has answered a request", model.name)


def _await_nodes(wanted: int, deadline: float) -> None:
    """Waits for the workers, since devices and placement are chosen from those that are there."""
    import ray

    from lockstep.cluster.launch.remote import connected_to

    reported = None
    with connected_to("auto"):
        while (joined := sum(node["Alive"] for node in ray.nodes())) < wanted:
            if time.monotonic() > deadline:
                raise StartupError(
                    f"only {joined} of {wanted} nodes have joined: "
                    "see /tmp/ray/session_latest/logs/monitor.* on the head"
                )
            if joined != reported:
                logger.info("Waiting for nodes: %d of %d have joined", joined, wanted)
                reported = joined
            time.sleep(0.5)


async def _require_answer(server: Endpoint, model: ModelConfig) -> None:
    """It writes a token or, if that is not what it does, scores a pair."""
    calls: dict[str, dict[str, Any]] = {
        "/v1/completions": {"prompt": "a", "max_tokens": 1},
        "/v1/score": {"queries": "a", "documents": "a"},
    }
    try:
        async with (
            server.session() as session,
            asyncio.timeout(model.queue_timeout + model.step_timeout),
        ):
            for route, body in calls.items():
                async with session.post(
                    server.url + route, json=body | {"model": model.name}
                ) as reply:
                    if reply.status != 400 or "wrong_task" not in await reply.text():
                        return await require_success(reply)
    except LockstepError as error:
        raise StartupError(f"{model.name} failed a request: {error}") from error
