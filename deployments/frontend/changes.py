"""Changes a running model's adapters, weights and pause, on every replica or on none.

A change is first checked by each group that is ready. It takes effect when it is written to the
model's `RuntimeState`, to which every group brings itself, whenever it starts.
"""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from dataclasses import replace
from itertools import accumulate
from operator import attrgetter
from typing import Any, Self

from ray.exceptions import RayError, RayTaskError

from lockstep.cluster.replica.state_store import change_state
from lockstep.cluster.rpc.link import GroupLink
from lockstep.deployments.frontend.errors import NotFoundError
from lockstep.deployments.routing.router import Router
from lockstep.engine.config import MAX_ADAPTERS
from lockstep.engine.core.fingerprint import base_id
from lockstep.engine.errors import RequestError, StartupError, UnavailableError
from lockstep.engine.request import fresh_id
from lockstep.engine.runtime_state import PauseMode, RuntimeState, Snapshot
from lockstep.engine.weight_transfer import InitInfo, UpdateInfo

logger = logging.getLogger(__name__)

_NO_TRAINER = "no replica is connected to a trainer: call /init_weight_transfer_engine"


class ModelChanges:
    """One call's way to change a model, through the groups that were ready when it came."""

    def __init__(self, router: Router, links: list[GroupLink]) -> None:
        self._router, self._links, self._name = router, links, router.config.name
        bases = {base_id(link.info.config) for link in links}
        settings = {
            (it.info.config["enable_lora"], it.info.config["enable_weight_updates"]) for it in links
        }
        if len(bases) > 1 or settings != {
            (router.config.enable_lora, router.config.enable_weight_updates)
        }:
            raise UnavailableError(f"{self._name} is being upgraded: try again when that is done")
        (self._base,), self._id = bases, fresh_id()

    @classmethod
    async def of(cls, router: Router) -> Self:
        """May wait for a group."""
        return cls(router, sorted(await router.changeable_groups(), key=attrgetter("group_id")))

    @property
    def world_size(self) -> int:
        return sum(len(link.info.ranks) for link in self._links)

    async def load_adapter(self, name: str, source: str, replaces: bool) -> str:
        def check_name(adapters: dict[str, Any]) -> None:
            if adapters.get(name) and not replaces:
                raise RequestError(
                    f"the adapter {name} is loaded already: load_inplace would replace it",
                    "lora_name",
                )
            if len(adapters) >= MAX_ADAPTERS and name not in adapters:
                raise RequestError(f"a model can have at most {MAX_ADAPTERS} adapters", "lora_name")

        def add(state: RuntimeState) -> RuntimeState:
            check_name(state.adapters)
            return state.with_adapter(name, snapshot, self._is_configured(name))

        check_name(self._router.replicas.serving.adapters)
        snapshot: Snapshot = await self._ask(self._links[0], "read_adapter", name, source)
        async with self._checking(snapshot):
            await self._ask_all("check_adapter", name, snapshot)
            await self._commit(add)
        return snapshot.digest

    async def unload_adapter(self, name: str) -> None:
        def remove(state: RuntimeState) -> RuntimeState:
            if not state.adapters.get(name, self._is_configured(name)):
                raise NotFoundError(f"there is no adapter {name!r}", "lora_name")
            return state.with_adapter(name, None, self._is_configured(name))

        await self._commit(remove)

    async def load_weights(self, source: str) -> str:
        async with self._only_update():
            snapshot = await self._ask(self._links[0], "read_weights", source)
            return await self._replace_weights(snapshot)

    async def pause(self, mode: PauseMode) -> None:
        """Returns once no reply is being written."""
        await self._commit(lambda state: replace(state, pause=mode))
        while not all(await self._ask_all("await_idle")):
            if not self._router.replicas.serving.pause:
                raise RequestError("the model was resumed before its replies had ended")

    async def resume(self) -> None:
        await self._commit(lambda state: replace(state, pause=None))

    async def reset_prefix_cache(self) -> None:
        await self._ask_all("reset_prefix_cache")

    async def join_trainer(self, init: InitInfo) -> None:
        if init.world_size != self.world_size + 1:
            raise RequestError(
                f"world_size is {init.world_size}, but the trainer and the {self.world_size} "
                f"ranks of {self._name} make {self.world_size + 1}",
                "init_info",
            )
        firsts = accumulate(
            (len(link.info.ranks) for link in self._links), initial=init.rank_offset
        )
        places = zip(self._links, firsts, strict=False)
        await _gather([self._ask(link, "join_trainer", init, first) for link, first in places])

    async def start_receiving(self) -> None:
        if not any(await self._ask_all("start_receiving")):
            raise RequestError(_NO_TRAINER)

    async def receive(self, update: UpdateInfo) -> None:
        if not any(await self._ask_all("receive", update)):
            raise RequestError(_NO_TRAINER)

    async def finish_receiving(self) -> str:
        async with self._only_update():
            digests = set().union(*await self._ask_all("finish_receiving"))
            if len(digests) > 1:
                raise RequestError("the replicas received different weights")
            if not digests:
                raise RequestError("no weights were received")
            return await self._replace_weights(Snapshot(digests.pop()))

    async def _replace_weights(self, snapshot: Snapshot) -> str:
        """All groups finish their replies before any changes, so that each can fail over."""
        async with self._checking(snapshot):
            await self._ask_all("check_weights", snapshot)
            while True:
                await self._ask_all("claim", self._id)  # again, lest it run out
                if all(await self._ask_all("drain")):
                    break
            replaced = self._router.replicas.serving.weight_version
            await self._commit(lambda state: state.with_weights(snapshot, replaced))
        logger.info("%s has the weights %s", self._name, snapshot.digest)
        return snapshot.digest

    @asynccontextmanager
    async def _only_update(self) -> AsyncIterator[None]:
        """Groups are claimed in order, so that of two updates at once, one goes on."""
        try:
            for link in self._links:
                await self._ask(link, "claim", self._id)
            yield
        finally:
            await self._tell_all("release", self._id)

    @asynccontextmanager
    async def _checking(self, snapshot: Snapshot) -> AsyncIterator[None]:
        try:
            yield
        except Exception:
            await self._tell_all("discard", snapshot)
            raise

    async def _commit(self, change: Callable[[RuntimeState], RuntimeState]) -> None:
        """A group that is lost from here on changes nothing: its successor will catch up."""

        async def apply(link: GroupLink) -> None:
            with suppress(RayError):
                link.hear_of(await link.update("apply", state))

        state = await asyncio.to_thread(change_state, self._name, self._base, change)
        await asyncio.gather(*map(apply, self._links))

    def _is_configured(self, name: str) -> bool:
        return name in self._router.config.lora_modules

    async def _ask_all(self, method: str, *arguments: Any) -> list[Any]:
        return await _gather([self._ask(link, method, *arguments) for link in self._links])

    async def _tell_all(self, method: str, *arguments: Any) -> None:
        with suppress(RequestError, UnavailableError):
            await self._ask_all(method, *arguments)

    async def _ask(self, link: GroupLink, method: str, *arguments: Any) -> Any:
        try:
            return await link.update(method, *arguments)
        except RayError as error:
            if isinstance(error, RayTaskError) and isinstance(error.cause, StartupError):
                raise RequestError(str(error.cause)) from error
            raise UnavailableError(
                f"group {link.group_id} was lost meanwhile: try again"
            ) from error


async def _gather(calls: list[Any]) -> list[Any]:
    """Waits for them all, even if one fails, so that none is still at work on a refused change."""
    outcomes = await asyncio.gather(*calls, return_exceptions=True)
    if errors := [each for each in outcomes if isinstance(each, BaseException)]:
        raise errors[0]
    return outcomes
