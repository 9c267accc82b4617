"""Holds what a leader owes to one gateway."""

import asyncio
from contextlib import suppress

from lockstep.cluster.messages import LONGEST_SILENCE_S, Mail
from lockstep.engine.request import Output

# Each message wakes the gateway and a client for each stream, on cores that a model may be using.
# So a request's first and last outputs leave at once, and those between together, this often.
_BRISKEST_PACE_S, _SLOWEST_PACE_S, _PACE_PER_STREAM_S = 0.05, 0.15, 0.01


class Mailbox:
    def __init__(self) -> None:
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
        pace_s = min(
            max(_BRISKEST_PACE_S, len(self._started) * _PACE_PER_STREAM_S), _SLOWEST_PACE_S
        )
        for event, seconds in ((self._urgent, pace_s), (self._filled, LONGEST_SILENCE_S)):
            with suppress(TimeoutError):
                async with asyncio.timeout(seconds):
                    await event.wait()
        self._urgent.clear()
        self._filled.clear()
        mail, self.mail = self.mail, Mail()
        return mail
