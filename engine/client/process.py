"""An engine in a child process, which shares no threads, GPU or collectives with its caller."""

import os
import signal
import socket
import subprocess
import sys
import threading
import time
import weakref
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection

from lockstep.engine.config import EngineConfig
from lockstep.engine.errors import LockstepError, StartupError, UnavailableError
from lockstep.engine.limits import ModelLimits
from lockstep.engine.request import Output, Request

Listener = Callable[[Output], None]


class EngineProcess:
    """An engine in a child, which ends when it is closed or collected. Usable from any thread."""

    def __init__(self, config: EngineConfig) -> None:
        ours, theirs = socket.socketpair()
        with theirs:  # a fresh interpreter, so the caller's script needs no `__main__` guard
            child = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__, str(theirs.fileno()), str(os.getpid())],
                env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # Ctrl-C is the caller's to handle
            )
        self._connection = Connection(ours.detach())
        self._sending = threading.Lock()
        self._listeners: dict[str, Listener] = {}
        self._owner = os.getpid()
        self.close = weakref.finalize(self, _end, child, self._owner)
        try:
            self._connection.send(config)
            self.limits, self.description = self._await_start()
        except BaseException:
            self.close()
            raise
        self._reader = threading.Thread(
            target=_read, args=(self._connection, self._listeners), daemon=True
        )
        self._reader.start()

    def submit(self, requests: list[Request], listener: Listener) -> None:
        if os.getpid() != self._owner:
            raise UnavailableError(
                "a pipeline cannot be used after a fork: make one in each process"
            )
        self._listeners |= {request.id: listener for request in requests}
        try:
            self._send(requests, [])
        except OSError as error:
            raise UnavailableError("the engine has stopped, or was closed") from error

    def cancel(self, request_ids: list[str]) -> None:
        if running := [each for each in request_ids if self._listeners.pop(each, None)]:
            with suppress(OSError):
                self._send([], running)

    def _send(self, requests: list[Request], cancelled: list[str]) -> None:
        with self._sending:
            self._connection.send((requests, cancelled))

    def _await_start(self) -> tuple[ModelLimits, str]:
        try:
            answer: tuple[ModelLimits, str] | LockstepError = self._connection.recv()
        except (EOFError, OSError) as error:
            raise StartupError(
                "the engine's process ended while starting; see its output"
            ) from error
        if isinstance(answer, LockstepError):
            raise answer
        return answer


def _read(connection: Connection, listeners: dict[str, Listener]) -> None:
    with suppress(EOFError, OSError):
        while True:
            for output in connection.recv():
                if listener := (listeners.pop if output.is_last else listeners.get)(
                    output.request_id, None
                ):
                    listener(output)
    for request_id, listener in list(listeners.items()):
        listener(
            Output(request_id, error=UnavailableError("the engine has stopped, or was closed"))
        )


def _end(child: "subprocess.Popen[bytes]", owner: int) -> None:
    """Nothing in it needs saving. Its followers are in its process group."""
    if os.getpid() == owner:
        with suppress(ProcessLookupError):
            os.killpg(child.pid, signal.SIGKILL)
        child.wait()


def _serve(connection: Connection) -> None:
    from lockstep.engine.client.local import local_engine

    try:
        with local_engine(connection.recv(), connection.send) as engine:
            connection.send((engine.limits, engine.executor.runner.decoder.kernels.description))
            while True:
                requests, cancelled = connection.recv()
                engine.submit(requests)
                engine.cancel(cancelled)
    except LockstepError as error:
        connection.send(error)


def _end_with(parent: int) -> None:
    """A closed socket is not sign enough: a fork of the parent may hold it open."""
    while os.getppid() == parent:
        time.sleep(0.2)
    os.killpg(0, signal.SIGKILL)


if __name__ == "__main__":
    threading.Thread(target=_end_with, args=(int(sys.argv[2]),), daemon=True).start()
    with suppress(EOFError, ConnectionError):
        _serve(Connection(int(sys.argv[1])))
