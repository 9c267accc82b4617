"""Work that all of a replica's ranks do together, beside their steps."""

import logging
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from lockstep.engine.devices.device import Device
from lockstep.engine.distributed.channel import Channel
from lockstep.engine.errors import StartupError

logger = logging.getLogger(__name__)


class RankService:
    """An object on each rank, whose methods the leader calls, on a channel of its own."""

    def __init__(self, channel: Channel, device: Device) -> None:
        """All ranks make one together, and followers obey from then on."""
        self.channel, self.device = channel.duplicate(), device
        if channel.rank > 0:
            threading.Thread(target=self._obey, name=type(self).__name__, daemon=True).start()

    def on_all_ranks(self, method: Callable[..., Any], *arguments: Any) -> list[Any]:
        """Each rank's result, or the first rank's error. For one thread at a time."""
        self.channel.broadcast_object((method.__name__, arguments))
        outcomes = self.channel.all_gather_object(self._attempt(method.__name__, arguments))
        if errors := [each for each in outcomes if isinstance(each, StartupError)]:
            raise errors[0]
        return outcomes

    def _obey(self) -> None:
        with suppress(EOFError, OSError):
            while True:
                method, arguments = self.channel.broadcast_object(("", ()))
                self.channel.all_gather_object(self._attempt(method, arguments))

    def _attempt(self, method: str, arguments: tuple[Any, ...]) -> Any:
        """Its result, or its error."""
        self.device.activate()
        try:
            return getattr(self, method)(*arguments)
        except StartupError as error:
            return error
        except Exception as error:
            logger.exception("%s failed", method)
            return StartupError(f"{type(error).__name__}: {error}")
