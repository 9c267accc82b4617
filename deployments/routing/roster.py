"""Finds a model's replica groups and keeps a link to each."""

import asyncio
import logging
from collections.abc import Callable
from contextlib import closing, suppress

from ray import serve
from ray.exceptions import RayError

from lockstep.cluster.link import GroupLink
from lockstep.cluster.messages import Notice
from lockstep.cluster.placement import live_groups
from lockstep.deployments.config import ModelConfig
from lockstep.deployments.edition import Edition
from lockstep.deployments.routing.diagnosis import diagnose
from lockstep.engine.errors import LockstepError, StartupError

logger = logging.getLogger(__name__)

_SEARCH_INTERVAL_S = 0.25
_REFRESH_INTERVAL_S = 2.0


class Roster:
    def __init__(
        self,
        config: ModelConfig,
        on_join: Callable[[GroupLink], None],
        on_loss: Callable[[GroupLink], None],
        on_notices: Callable[[dict[str, Notice]], None],
    ) -> None:
        self.config = config
        self.editions: dict[GroupLink, Edition] = {}
        self.last_edition: Edition | None = None  # it outlives its groups
        self.problem: str | None = None
        self._on_join, self._on_loss, self._on_notices = on_join, on_loss, on_notices
        self._connections: dict[str, asyncio.Task[None]] = {}
        self._reading_edition = asyncio.Lock()
        self._alarm: asyncio.Task[None] | None = None
        self._diagnosis: asyncio.Task[None] | None = None
        self._discovery = asyncio.create_task(self._discover())

    @property
    def ready(self) -> list[GroupLink]:
        return [link for link in self.editions if not link.standing.is_draining]

    @property
    def starting(self) -> set[str]:
        return self._connections.keys() - {link.group_id for link in self.editions}

    def set_wanted(self, is_wanted: bool) -> None:
        """Serve's autoscaler starts a model from zero while a call to it is waiting."""
        if is_wanted and self.config.fewest_replicas == 0 and not self.ready:
            if self._alarm is None or self._alarm.done():
                self._alarm = asyncio.create_task(self._wake())
        elif self._alarm:
            self._alarm.cancel()
            self._alarm = None

    def close(self) -> None:
        self.set_wanted(False)
        for task in (self._discovery, *self._connections.values()):
            task.cancel()

    async def _wake(self) -> None:
        with suppress(RayError, serve.exceptions.RayServeException):  # it is being replaced
            handle = await asyncio.to_thread(serve.get_app_handle, self.config.application_name)
            await handle.wake.remote()
        await asyncio.sleep(_REFRESH_INTERVAL_S)

    async def _discover(self) -> None:
        while True:
            with suppress(RayError):  # the links that exist need no head node
                groups = await asyncio.to_thread(live_groups, self.config.name)
                for group_id in groups - self._connections.keys():
                    self._connections[group_id] = asyncio.create_task(self._connect(group_id))
            if not self._connections and (self._diagnosis is None or self._diagnosis.done()):
                self._diagnosis = asyncio.create_task(self._diagnose())
            is_short = self._alarm or len(self._connections) < self.config.fewest_replicas
            await asyncio.sleep(_SEARCH_INTERVAL_S if is_short else _REFRESH_INTERVAL_S)

    async def _diagnose(self) -> None:
        with suppress(RayError):
            self.problem = await asyncio.to_thread(diagnose, self.config, bool(self._alarm))
        await asyncio.sleep(_REFRESH_INTERVAL_S)

    async def _connect(self, group_id: str) -> None:
        try:
            link = await GroupLink.open(self.config.name, group_id, self.config.watchdog_timeout)
            with closing(link):
                self.editions[link] = await self._edition_of(link)
                await self._carry(link)
        except (RayError, ValueError):
            pass  # it ended before it was ready, and its supervisor says why
        except LockstepError as error:
            if self.problem != str(error):
                logger.error("%s: %s", self.config.name, error)
            self.problem = str(error)
            await asyncio.sleep(_REFRESH_INTERVAL_S)
        finally:
            del self._connections[group_id]

    async def _carry(self, link: GroupLink) -> None:
        self.problem = None
        self._on_join(link)
        try:
            await link.run(self.config.watchdog_timeout, self._on_notices)
        except* (RayError, OSError):
            if not link.standing.is_draining:
                logger.warning("Group %s of %s left routing", link.group_id, self.config.name)
        finally:
            del self.editions[link]
            self._on_loss(link)

    async def _edition_of(self, link: GroupLink) -> Edition:
        async with self._reading_edition:
            known = filter(None, [self.last_edition, *self.editions.values()])
            edition = next((each for each in known if each.describes(link.info)), None)
            try:
                self.last_edition = edition or await asyncio.to_thread(Edition, link.info)
            except LockstepError as error:
                raise StartupError(f"a gateway cannot read the model's files: {error}") from error
            return self.last_edition
