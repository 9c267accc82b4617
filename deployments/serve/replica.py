"""The deployment whose every replica supervises one replica group."""

import asyncio
import logging
import math
import time
from collections import deque
from contextlib import suppress
from itertools import count
from typing import Any

from ray import serve
from ray.exceptions import RayError, RayTaskError

from lockstep.cluster.replica.group import ReplicaGroup
from lockstep.cluster.replica.placement import (
    first_departure,
    other_nodes_of_group,
    with_share_of_cores,
)
from lockstep.deployments.config import GatewayConfig, ModelConfig, ServerConfig
from lockstep.deployments.serve.autoscaling import DEMAND, demand
from lockstep.deployments.serve.state import (
    FailedStart,
    applications,
    clear_failure,
    report_failure,
    reported_failure,
    running_config,
)
from lockstep.engine.errors import StartupError, UnavailableError
from lockstep.engine.logs import configure_logs, log_to_stderr

logger = logging.getLogger(__name__)

_LONGEST_BACK_OFF_S = 300
_DEATHS_BEFORE_FINAL = 5
_POLL_S = 1
_MOST_RESTARTS, _RESTARTS_WITHIN_S = 3, 600
_PLACING_AGAIN_S = 30  # a rank that is stuck in a driver may never give up its place


class Replica:
    """Starts and supervises one replica group.

    It restarts a lost group itself if that was all on this node. Otherwise, or if that fails, its
    health check does, and Serve replaces both.

    Serve would give up for good after three failed starts, however passing their cause. So a
    replica never fails to start: it reports the cause, backs off, and tries again.
    """

    async def __init__(self, config: ModelConfig, is_prefill: bool, *_: object) -> None:  # type: ignore[misc]
        """Serve awaits this. It finds the prefill deployment only among the arguments."""
        log_to_stderr()
        self._config, self._is_prefill = config, is_prefill
        self._group: ReplicaGroup | None = None
        self._is_stopping = False
        self._is_losing_a_node = False
        self._failure: str | None = None
        for attempt in count(1):
            try:
                group = await self._start_group()
                break
            except RayError as error:
                if self._is_stopping:
                    await asyncio.Future()  # Serve ends this process
                await self._back_off(error, attempt)
        if attempt > 1:
            await asyncio.to_thread(clear_failure, config.application_name)
        others = await asyncio.to_thread(other_nodes_of_group)
        self._node_watch = asyncio.create_task(self._watch_nodes(others))
        self._group_watch = asyncio.create_task(self._restart_lost_groups(group, not others))

    async def reconfigure(self, user_config: dict[str, Any]) -> None:
        """Does nothing: a `user_config` serves only to have Serve forget its failed starts."""

    async def check_health(self) -> None:
        if self._failure:
            raise UnavailableError(self._failure)
        if self._is_losing_a_node:
            raise UnavailableError("one of the group's nodes is being drained")

    async def record_autoscaling_stats(self) -> dict[str, float]:
        load = self._group and self._group.load
        return {DEMAND: demand(load, self._config) if load else 0.0}

    async def wake(self) -> None:
        """Does nothing: it is the waiting call that tells Serve of demand for a model at zero."""

    async def __del__(self) -> None:
        """Drains the group. Serve awaits this, for up to the drain timeout."""
        self._is_stopping = True
        if self._group:
            await self._group.stop()

    async def _start_group(self, placing_s: float | None = None) -> ReplicaGroup:
        server = running_config(await asyncio.to_thread(applications))
        gateways = server or GatewayConfig()
        configure_logs(*(logs := (gateways.log_level, gateways.log_format)))
        config = await asyncio.to_thread(_with_threads, self._config, server)
        self._group = ReplicaGroup(config.name, config, config.watchdog_timeout, self._is_prefill)
        await self._group.start(logs, placing_s)
        return self._group

    async def _restart_lost_groups(self, group: ReplicaGroup, can_restart: bool) -> None:
        restarts = deque([-math.inf] * _MOST_RESTARTS, _MOST_RESTARTS)
        try:
            await group.until_ended()
            while can_restart and not self._is_stopping:
                if time.monotonic() - restarts[0] < _RESTARTS_WITHIN_S:
                    break  # it may fare better in another place
                restarts.append(time.monotonic())
                group = await self._start_group(_PLACING_AGAIN_S)
                await group.until_ended()
        except Exception as error:
            logger.warning("%s did not restart in place: %r", self._config.name, error)
        self._failure = group.failure

    async def _back_off(self, error: RayError, attempt: int) -> None:
        """Report a failed start, and wait until the next is due or a deploy clears the report."""
        name, application = self._config.name, self._config.application_name
        cause = error.cause if isinstance(error, RayTaskError) else None
        failure = FailedStart(
            cause=str(cause or "a rank died while loading: it may have run out of memory"),
            is_final=isinstance(cause, StartupError) or attempt >= _DEATHS_BEFORE_FINAL,
            replica_id=serve.get_replica_context().replica_id.unique_id,
        )
        wait_s = min(2**attempt, _LONGEST_BACK_OFF_S)
        logger.warning("%s did not start, and tries again in %d s: %s", name, wait_s, failure.cause)
        await asyncio.to_thread(report_failure, application, failure)
        with suppress(TimeoutError):
            async with asyncio.timeout(wait_s):
                while await asyncio.to_thread(reported_failure, application):
                    await asyncio.sleep(_POLL_S)

    async def _watch_nodes(self, nodes: set[str]) -> None:
        """Notices that a follower's node is being drained: Serve knows only the leader's."""
        while nodes and not self._is_losing_a_node:
            await asyncio.sleep(_POLL_S)
            with suppress(RayError, OSError):  # the head may be away
                departure = await asyncio.to_thread(first_departure, nodes)
                self._is_losing_a_node = departure - time.time() < self._config.drain_timeout + 5


def _with_threads(config: ModelConfig, server: ServerConfig | None) -> ModelConfig:
    """CPU ranks divide a node's cores among all that the server may come to have."""
    if config.device != "cpu" or config.threads:
        return config
    models = {config.name: config} | {each.name: each for each in (server.models if server else [])}
    beside = (each for each in models.values() if _may_share_nodes(each, config))
    return with_share_of_cores(config, [it for each in beside for it in each.pools(1)])


def _may_share_nodes(*models: ModelConfig) -> bool:
    return len({each.worker_pool for each in models} - {None}) < 2
