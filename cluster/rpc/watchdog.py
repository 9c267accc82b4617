"""Tells a peer that has stalled from one that is lost, by how long it has been silent."""

import asyncio
from collections.abc import Callable

STALL_S = 2.0
"""Four heartbeats. Requests leave a group that stalls, but it stays up, and may come back."""

_TICK_S = 0.25


class Watchdog:
    """Times a peer's silence. It counts ticks, so this process's own pauses do not count."""

    def __init__(self, timeout_s: float, on_change: Callable[[], None] = lambda: None) -> None:
        """`on_change` is called when the peer stalls, and when it recovers."""
        self.timeout_s = timeout_s
        self.is_stalled = False
        self._on_change = on_change
        self._silent_s = 0.0

    def feed(self) -> None:
        self._silent_s = 0.0
        self._set_stalled(False)

    async def run(self) -> None:
        """Raises `TimeoutError` once the peer has been silent for `timeout_s`."""
        while self._silent_s < self.timeout_s:
            self._set_stalled(self._silent_s >= STALL_S)
            await asyncio.sleep(_TICK_S)
            self._silent_s += _TICK_S
        raise TimeoutError(f"no answer for {self.timeout_s:g} s")

    def _set_stalled(self, is_stalled: bool) -> None:
        if is_stalled != self.is_stalled:
            self.is_stalled = is_stalled
            self._on_change()
