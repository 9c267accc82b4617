"""Holds the outputs that a leader owes to one gateway."""

import asyncio
import time
from contextlib import suppress

from lockstep.engine.request import Output

# A message through Ray and the proxy costs as much CPU as a small model's step. So a request's
# first and last outputs leave at once, and those between leave together, this often.
_PACE_S = 0.05
_LONGEST_POLL_S = 5.0


class Mailbox:
    def __init__(self) -> None:
        self.last_visit = time.monotonic()
        self._outputs: dict[str, Output] = {}
        self._started: set[str] = set()
        self._filled = asyncio.Event()
        self._urgent = asyncio.Event()

    def put(self, output: Output) -> None:
        request_id = output.request_id
        if (earlier := self._outputs.setdefault(request_id, output)) is not output:
            earlier.extend(output)
        self._filled.set()
        if output.is_last or request_id not in self._started:
            self._urgent.set()
        if output.is_last:
            self._started.discard(request_id)
        elif output.tokens:
            self._started.add(request_id)

    def forget(self, request_id: str) -> None:
        self._outputs.pop(request_id, None)
        self._started.discard(request_id)

    async def take(self) -> list[Output]:
        self.last_visit = time.monotonic()
        for event, seconds in ((self._urgent, _PACE_S), (self._filled, _LONGEST_POLL_S)):
            with suppress(TimeoutError):
                async with asyncio.timeout(seconds):
                    await event.wait()
        self._urgent.clear()
        self._filled.clear()
        outputs, self._outputs = self._outputs, {}
        return list(outputs.values())
