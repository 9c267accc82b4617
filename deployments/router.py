"""Keeps a link to each live replica group of a model, and picks one for each request."""

import asyncio
import logging

from lockstep.cluster.link import GroupLink
from lockstep.cluster.placement import live_groups
from lockstep.engine.errors import UnavailableError

logger = logging.getLogger(__name__)

_SEARCH_INTERVAL_S = 0.25
_REFRESH_INTERVAL_S = 5.0


class Router:
    def __init__(self, model: str, replicas: int) -> None:
        self.links: list[GroupLink] = []
        self._model = model
        self._replicas = replicas
        self._connections: dict[str, asyncio.Task[None]] = {}
        self._discovery = asyncio.create_task(self._discover())

    def pick(self) -> GroupLink:
        """The least busy group. Equals take turns."""
        if not self.links:
            raise UnavailableError(f"no replica of {self._model} is ready")
        link = min(self.links, key=lambda link: link.outstanding)
        self.links.remove(link)
        self.links.append(link)
        return link

    async def _discover(self) -> None:
        while True:
            try:
                groups = await asyncio.to_thread(live_groups, self._model)
            except Exception:
                logger.exception("Ray did not list the replica groups of %s", self._model)
                groups = set()
            for group_id in groups - self._connections.keys():
                self._connections[group_id] = asyncio.create_task(self._connect(group_id))
            complete = len(self._connections) >= self._replicas
            await asyncio.sleep(_REFRESH_INTERVAL_S if complete else _SEARCH_INTERVAL_S)

    async def _connect(self, group_id: str) -> None:
        link = None
        try:
            link = await GroupLink.open(self._model, group_id)
            self.links.append(link)
            await link.run()
        except Exception:
            if link is not None:
                logger.warning("Replica group %s of %s was lost", group_id, self._model)
        finally:
            self.links = [other for other in self.links if other is not link]
            del self._connections[group_id]
