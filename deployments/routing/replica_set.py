"""Finds a model's replica groups and keeps a link to each."""

import asyncio
import logging
from contextlib import closing, suppress
from functools import partial
from operator import attrgetter
from typing import Protocol

from ray.exceptions import RayError

from lockstep.cluster.rpc.link import GroupLink
from lockstep.cluster.rpc.messages import OutputBatch, Scheduled
from lockstep.deployments.background import BackgroundTasks
from lockstep.deployments.config import ModelConfig
from lockstep.deployments.routing.directory import Directory, Problem
from lockstep.deployments.routing.model_version import ModelVersion
from lockstep.engine.errors import LockstepError, StartupError
from lockstep.engine.runtime_state import Serving

logger = logging.getLogger(__name__)

_SEARCH_INTERVAL_S = 0.25
_REFRESH_INTERVAL_S = 2.0


class ReplicaObserver(Protocol):
    """What a replica set needs of its router."""

    @property
    def held(self) -> int:
        """Requests that wait for a group."""

    def on_replica_added(self, link: GroupLink) -> None: ...
    def on_replica_lost(self, link: GroupLink, has_failed: bool) -> None: ...
    def on_stall(self) -> None: ...
    def on_message(self, message: OutputBatch | Scheduled) -> None: ...


class ReplicaSet:
    """One model's live groups, as one gateway sees them, each with its model version."""

    def __init__(
        self,
        config: ModelConfig,
        directory: Directory,
        tasks: BackgroundTasks,
        observer: ReplicaObserver,
    ) -> None:
        self.config = config
        self.versions: dict[GroupLink, ModelVersion] = {}  # of every group that is connected
        self.last_version: ModelVersion | None = None  # it outlives its groups
        self.has_found_none = False  # whether there has been a time with no group that could answer
        self._serving = Serving()
        self._directory = directory
        self._tasks = tasks
        self._observer = observer
        self._failure_to_start: Problem | None = None
        self._failures_to_connect: dict[str, str] = {}  # by group
        self._connections: dict[str, asyncio.Task[None]] = {}
        self._version_lock = asyncio.Lock()
        self._loops = [
            tasks.start("discovery", self._discover),
            tasks.start("diagnosis", self._diagnose),
            tasks.start("wake-up", self._wake),
        ]

    @property
    def ready(self) -> list[GroupLink]:
        """Those that take requests."""
        return [
            it for it in self.versions if not (it.status.is_draining or it.info.prefill_endpoint)
        ]

    @property
    def prefillers(self) -> list[GroupLink]:
        return [
            it for it in self.versions if it.info.prefill_endpoint and not it.status.is_draining
        ]

    @property
    def serving(self) -> Serving:
        """What the groups that are most up to date serve, or last served."""
        newest_first = (link.serving for link in reversed(self.ready))
        self._serving = max(newest_first, key=attrgetter("generation"), default=self._serving)
        return self._serving

    @property
    def starting(self) -> set[str]:
        return self._connections.keys() - {link.group_id for link in self.versions}

    @property
    def problem(self) -> Problem | None:
        """Why no group is ready, unless they are only asleep or loading."""
        if self.ready:
            causes = [link.serving.problem for link in self.ready]
            return Problem(str(causes[0]), is_final=True) if all(causes) else None
        unreachable = (Problem(cause) for cause in self._failures_to_connect.values())
        return self._failure_to_start or next(unreachable, None)

    def reconfigure(self, config: ModelConfig) -> None:
        """Take new settings. The present groups may be about to go, so forget their version."""
        if config != self.config:
            self.config, self.last_version, self._failure_to_start = config, None, None

    def close(self) -> None:
        for task in (*self._loops, *self._connections.values()):
            task.cancel()

    async def _discover(self) -> None:
        while True:
            with suppress(RayError):  # the links that exist need no head node
                groups = await self._directory.find_groups(self.config)
                self.has_found_none |= not groups
                for group_id in sorted(groups - self._connections.keys()):
                    task = self._tasks.start("replica link", partial(self._connect, group_id))
                    self._connections[group_id] = task
                    task.add_done_callback(partial(self._forget, group_id))
            for _ in range(int(_REFRESH_INTERVAL_S / _SEARCH_INTERVAL_S)):
                await asyncio.sleep(_SEARCH_INTERVAL_S)
                fewest = self.config.fewest_replicas + (self.config.prefill_replicas or 0)
                if self._observer.held or len(self._connections) < fewest:
                    break

    def _forget(self, group_id: str, _: object) -> None:
        del self._connections[group_id]

    async def _diagnose(self) -> None:
        while True:
            if not self.ready:
                with suppress(RayError):
                    is_awaited = self._observer.held > 0
                    problem = await self._directory.diagnose(self.config, is_awaited)
                    self._failure_to_start = None if self.ready else problem
                    self.has_found_none |= bool(self._failure_to_start)
            await asyncio.sleep(_REFRESH_INTERVAL_S)

    async def _wake(self) -> None:
        """While requests are held, keep a call waiting: Serve then starts the model from zero."""
        while True:
            await asyncio.sleep(_SEARCH_INTERVAL_S)
            if not self._needs_waking:
                continue
            call = asyncio.create_task(self._directory.wake(self.config))
            try:
                while self._needs_waking and not call.done():
                    await asyncio.wait([call], timeout=_SEARCH_INTERVAL_S)
            finally:
                call.cancel()
            if call.done():
                call.result()

    @property
    def _needs_waking(self) -> bool:
        return self._observer.held > 0 and self.config.fewest_replicas == 0 and not self.ready

    async def _connect(self, group_id: str) -> None:
        """Connect to a group, retrying if need be, and use the link until the group has gone."""
        try:
            while True:
                try:
                    with closing(await self._directory.connect(self.config, group_id)) as link:
                        return await self._use_link(link, await self._version_of(link))
                except LockstepError as error:
                    if self._failures_to_connect.get(group_id) != str(error):
                        logger.error("%s: %s", self.config.name, error)
                    self._failures_to_connect[group_id] = str(error)
                    await asyncio.sleep(_REFRESH_INTERVAL_S)
        except (RayError, LookupError):
            pass  # it ended before it was ready, and its supervisor says why
        finally:
            self._failures_to_connect.pop(group_id, None)

    async def _use_link(self, link: GroupLink, version: ModelVersion) -> None:
        observer, has_failed = self._observer, False
        self.versions[link], self._failure_to_start = version, None
        self._failures_to_connect.pop(link.group_id, None)
        try:
            observer.on_replica_added(link)
            await link.run(self.config.watchdog_timeout, observer.on_message, observer.on_stall)
        except* (RayError, OSError):
            if has_failed := not link.status.is_draining:
                logger.warning("Group %s of %s left routing", link.group_id, self.config.name)
        finally:
            del self.versions[link]
            if link.serving.generation >= self._serving.generation:
                self._serving = link.serving
            observer.on_replica_lost(link, has_failed)

    async def _version_of(self, link: GroupLink) -> ModelVersion:
        async with self._version_lock:
            known = filter(None, [self.last_version, *self.versions.values()])
            version = next((each for each in known if each.describes(link.info)), None)
            try:
                version = version or await asyncio.to_thread(ModelVersion, link.info)
            except LockstepError as error:
                raise StartupError(f"a gateway cannot read the model's files: {error}") from error
            self.last_version = self.last_version if link.info.prefill_endpoint else version
            return version
