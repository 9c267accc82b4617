"""Processes that can be frozen and killed, the sockets between them, and their clock."""

import asyncio
import heapq
import math
from collections import deque
from itertools import count

from lockstep.cluster.rpc.connection import Connection


class Clock:
    """Time passes only when no process has anything to do."""

    def __init__(self, rng):
        self.now, self.unix_offset = 0.0, 1e9
        self.rng = rng
        self.processes = []
        self.unhandled = []  # what escaped from a task or a callback
        self._events, self._order = [], count()

    def at(self, moment, event):
        heapq.heappush(self._events, (moment, next(self._order), event))

    def run(self, coroutine):
        """Run it in a process of its own, and the others beside it."""
        task = Process(self).create_task(coroutine)
        try:
            while not task.done():
                self._advance()
            return task.result()
        finally:
            for process in self.processes:
                process.kill()
            while self.processes:
                self.processes[0].run_until_idle()

    def _advance(self):
        process = min(self.processes, key=Process.due)
        if self._events and self._events[0][0] <= process.due():
            self.now, _, event = heapq.heappop(self._events)
            event()
        else:
            assert process.due() < math.inf, "every process waits for ever"
            self.now = max(self.now, process.due())
            process.run_until_idle()


class Process(asyncio.BaseEventLoop):
    """An event loop that hands the thread back where a real one would sleep."""

    def __init__(self, clock):
        super().__init__()
        self.clock = clock
        self.is_frozen = self.is_dead = False
        self.sockets = []
        self._wake_at = clock.now
        self._selector, self._clock_resolution = self, 1e-9
        self.set_exception_handler(lambda _, report: self.is_dead or clock.unhandled.append(report))
        clock.processes.append(self)

    def due(self):
        return math.inf if self.is_frozen else self._wake_at

    def run_until_idle(self):
        if self.is_dead:
            for task in asyncio.all_tasks(self):
                task.cancel()
        self.run_forever()
        if self._ready:
            self._wake_at = self.clock.now
        elif self.is_dead and not asyncio.all_tasks(self):
            self.clock.processes.remove(self)
            self._closed = True

    def kill(self, closing_sockets=True):
        """A machine that loses power closes no socket."""
        if not self.is_dead:
            for socket in self.sockets if closing_sockets else ():
                socket.abort()
            self.is_dead, self.is_frozen, self._wake_at = True, False, self.clock.now

    async def call(self, coroutine):
        """Run it here, for a caller in another process."""
        task, caller = self.create_task(coroutine), asyncio.get_running_loop()
        ended = asyncio.Event()
        task.add_done_callback(lambda _: caller.is_dead or ended.set())
        await ended.wait()
        if task.cancelled():
            raise ConnectionError("the process has died")
        return task.result()

    # What BaseEventLoop asks of a subclass and of its selector.

    def time(self):
        return self.clock.now

    def call_soon(self, *arguments, **options):
        self._write_to_self()
        return super().call_soon(*arguments, **options)

    def run_in_executor(self, executor, function, *arguments):
        async def later():
            await asyncio.sleep(self.clock.rng.uniform(0, 0.05))
            return function(*arguments)

        return self.create_task(later())

    def select(self, timeout):
        if timeout != 0:
            self._wake_at = math.inf if timeout is None else self.clock.now + timeout
            self.stop()

    def _write_to_self(self):
        self._wake_at = self.clock.now

    def _process_events(self, events):
        pass


class Socket:
    """One end of a TCP connection, as a stream's writer and transport."""

    def __init__(self, process):
        self.process, self.transport, self.peer = process, self, None
        self.reader = asyncio.StreamReader(loop=process)
        self._in_flight, self._is_closed = deque(), False
        process.sockets.append(self)

    def write(self, data):
        """Empty data closes."""
        if not self.process.is_dead:
            clock = self.process.clock
            self._in_flight.append(data)
            clock.at(clock.now + clock.rng.uniform(0.0001, 0.01), self._arrive)

    async def drain(self):
        pass

    def is_closing(self):
        return self._is_closed

    def abort(self):
        if not self._is_closed:
            self.write(b"")
            self._is_closed = True

    def _arrive(self):
        data, reader = self._in_flight.popleft(), self.peer.reader
        if not self.peer.process.is_dead:
            reader.feed_data(data) if data else reader.feed_eof()


def connect(*two_processes):
    near, far = map(Socket, two_processes)
    near.peer, far.peer = far, near
    return Connection(near.reader, near), Connection(far.reader, far)
