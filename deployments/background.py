"""Keeps a gateway's background tasks running, and counts their failures."""

import asyncio
import logging
import time
from collections import Counter
from collections.abc import Awaitable, Callable

logger = logging.getLogger(__name__)

_RESTART_DELAY_S = 0.25
_STEADY_S = 5.0  # a task that has run for this long has recovered
_FAILURES_OF_A_BROKEN_TASK = 3


class BackgroundTasks:
    """Named tasks, each restarted if it raises. The names show in /health, which needs no key."""

    def __init__(self) -> None:
        self.restarts: Counter[str] = Counter()
        self._tasks: set[asyncio.Task[None]] = set()  # the loop holds them only weakly
        self._streaks: dict[str, tuple[int, float]] = {}  # failures in a row, and the last's time

    @property
    def broken(self) -> list[str]:
        """The tasks that fail as soon as they are restarted."""
        return [name for name in self._streaks if self._streak(name) >= _FAILURES_OF_A_BROKEN_TASK]

    def start(self, name: str, work: Callable[[], Awaitable[None]]) -> asyncio.Task[None]:
        """Run `work` until it returns or is cancelled."""
        task = asyncio.create_task(self._supervise(name, work), name=name)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    async def _supervise(self, name: str, work: Callable[[], Awaitable[None]]) -> None:
        while True:
            try:
                return await work()
            except Exception:
                logger.exception("The background task %r failed, and will be restarted", name)
            self.restarts[name] += 1
            self._streaks[name] = self._streak(name) + 1, time.monotonic()
            await asyncio.sleep(_RESTART_DELAY_S)

    def _streak(self, name: str) -> int:
        failures, latest = self._streaks.get(name, (0, 0.0))
        return failures if time.monotonic() - latest < _STEADY_S else 0
