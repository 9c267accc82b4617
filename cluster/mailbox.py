"""Holds what a leader owes to one gateway."""

import asyncio
import time
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from lockstep.engine.request import Output

# A message through Ray and the proxy costs as much CPU as a small model's step. So a request's
# first and last outputs leave at once, and those between leave together, this often. The
# proxy pays for each stream, so many streams slow the pace.
_BRISKEST_PACE_S, _SLOWEST_PACE_S, _PACE_PER_STREAM_S = 0.05, 0.15, 0.01
LONGEST_POLL_S = 0.5


class Notice(NamedTuple):
    """What one gateway tells the others, by way of the leaders. The higher serial is newer."""

    serial: int
    content: Any


@dataclass
class Mail:
    outputs: dict[str, Output] = field(default_factory=dict)  # by request
    cache_changes: dict[bytes, bool] = field(default_factory=dict)  # is this prefix now cached?
    notices: dict[str, Notice] = field(default_factory=dict)  # by gateway


class Mailbox:
    def __init__(self) -> None:
        self.last_visit = time.monotonic()
        self.mail = Mail()
        self.requests: set[str] = set()
        self._started: set[str] = set()
        self._filled = asyncio.Event()
        self._urgent = asyncio.Event()

    def put(self, output: Output) -> None:
        request_id = output.request_id
        if (earlier := self.mail.outputs.setdefault(request_id, output)) is not output:
            earlier.extend(output)
        self._filled.set()
        if output.is_last or request_id not in self._started:
            self._urgent.set()
        if output.is_last:
            self._started.discard(request_id)
            self.requests.discard(request_id)
        elif output.tokens:
            self._started.add(request_id)

    def forget(self, request_id: str) -> None:
        self.mail.outputs.pop(request_id, None)
        self._started.discard(request_id)
        self.requests.discard(request_id)

    async def take(self) -> Mail:
        self.last_visit = time.monotonic()
        pace_s = min(
            max(_BRISKEST_PACE_S, len(self._started) * _PACE_PER_STREAM_S), _SLOWEST_PACE_S
        )
        for event, seconds in ((self._urgent, pace_s), (self._filled, LONGEST_POLL_S)):
            with suppress(TimeoutError):
                async with asyncio.timeout(seconds):
                    await event.wait()
        self._urgent.clear()
        self._filled.clear()
        mail, self.mail = self.mail, Mail()
        return mail
