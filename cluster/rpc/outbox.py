"""What a leader has yet to send to one gateway."""

import asyncio
from contextlib import suppress
from operator import attrgetter

from lockstep.cluster.rpc.gossip import Report
from lockstep.cluster.rpc.messages import HEARTBEAT_S, OutputBatch, ReplicaStatus
from lockstep.engine.devices.usage import ResourceUsage
from lockstep.engine.request import Output
from lockstep.engine.runtime_state import Serving

# Each message wakes the gateway and a client for each stream, on cores that a model may be using.
# So a request's first and last outputs leave at once, and those between together, this often.
_MIN_INTERVAL_S, _MAX_INTERVAL_S, _INTERVAL_PER_STREAM_S = 0.05, 0.15, 0.01

_MAX_ENTRIES = 10_000  # in a message, which holds the gateway's loop while it is read


class Outbox:
    """Merges a gateway's outputs by request, and says when to send them."""

    def __init__(self) -> None:
        self.outputs: dict[str, Output] = {}  # by request
        self.cache_changes: dict[bytes, bool] = {}
        self.reports: dict[str, Report] = {}
        self.serving: Serving | None = None
        self.usage: list[ResourceUsage] = []
        self.requests: set[str] = set()
        self._started: set[str] = set()
        self._filled = asyncio.Event()
        self._urgent = asyncio.Event()

    def put(self, output: Output) -> None:
        request_id = output.request_id
        if (earlier := self.outputs.setdefault(request_id, output)) is not output:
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
        self.outputs.pop(request_id, None)
        self._started.discard(request_id)
        self.requests.discard(request_id)

    def flush(self) -> None:
        self._urgent.set()
        self._filled.set()

    async def due(self) -> None:
        """Return when it is time to send."""
        interval_s = min(
            max(_MIN_INTERVAL_S, len(self._started) * _INTERVAL_PER_STREAM_S), _MAX_INTERVAL_S
        )
        for event, seconds in ((self._urgent, interval_s), (self._filled, HEARTBEAT_S)):
            with suppress(TimeoutError):
                async with asyncio.timeout(seconds):
                    await event.wait()

    def take(self, status: ReplicaStatus) -> OutputBatch:
        """The next batch, with the small outputs first. What does not fit is due again at once."""
        self._urgent.clear()
        self._filled.clear()
        batch = OutputBatch(status, [], self.cache_changes, self.reports, self.serving, self.usage)
        self.cache_changes, self.reports, self.serving, self.usage = {}, {}, None, []
        room = _MAX_ENTRIES
        for output in sorted(self.outputs.values(), key=attrgetter("entries")):
            if output.entries > room:
                if not (piece := output.split_off(room)).is_empty:
                    batch.outputs.append(piece)
                self.flush()
                break
            batch.outputs.append(self.outputs.pop(output.request_id))
            room -= output.entries
        return batch
