"""An engine in a child process, which shares no threads, GPU or collectives with its caller."""

import os
import shutil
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
from queue import SimpleQueue
from tempfile import mkdtemp
from typing import Any

from lockstep.engine.config import EngineConfig
from lockstep.engine.errors import LockstepError, StartupError, UnavailableError
from lockstep.engine.limits import ModelLimits
from lockstep.engine.request import Output, Request, fresh_id

Listener = Callable[[Output], None]


class EngineProcess:
    """An engine in a child, which ends when it is closed or collected. Usable from any thread."""

    def __init__(self, config: EngineConfig) -> None:
        ours, theirs = socket.socketpair()
        snapshots = mkdtemp(prefix="lockstep-") if config.changes_at_run_time else None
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
        self.close = weakref.finalize(self, _end, child, self._owner, snapshots)
        try:
            self._connection.send((config, snapshots))
            self.limits, self.description = self._await_start()
        except BaseException:
            self.close()
            raise
        self._reader = threading.Thread(
            target=_read, args=(self._connection, self._listeners), daemon=True
        )
        self._reader.start()

    def submit(self, requests: list[Request], listener: Listener) -> None:
        self._send(("submit", requests), {request.id: listener for request in requests})

    def load_adapter(self, name: str, source: str) -> str:
        """Returns its digest, for `Request.adapter`."""
        answers, call_id = SimpleQueue[Output](), fresh_id()
        self._send(("load_adapter", call_id, name, source), {call_id: answers.put})
        if error := (answer := answers.get()).error:
            raise error
        return answer.weight_versions[0]

    def cancel(self, request_ids: list[str]) -> None:
        if running := [each for each in request_ids if self._listeners.pop(each, None)]:
            with suppress(UnavailableError):
                self._send(("cancel", running), {})

    def _send(self, message: tuple[Any, ...], listeners: dict[str, Listener]) -> None:
        if os.getpid() != self._owner:
            raise UnavailableError(
                "a pipeline cannot be used after a fork: make one in each process"
            )
        self._listeners |= listeners
        try:
            with self._sending:
                self._connection.send(message)
        except OSError as error:
            raise UnavailableError("the engine has stopped, or was closed") from error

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


def _end(child: "subprocess.Popen[bytes]", owner: int, snapshots: str | None) -> None:
    """Nothing in it needs saving. Its followers are in its process group."""
    if os.getpid() == owner:
        with suppress(ProcessLookupError):
            os.killpg(child.pid, signal.SIGKILL)
        child.wait()
        if snapshots:
            shutil.rmtree(snapshots, ignore_errors=True)


def _serve(connection: Connection) -> None:
    from lockstep.engine.client.local import updatable_engine

    def deliver(outputs: list[Output]) -> None:
        with sending:
            connection.send(outputs)

    def loaded(call_id: str, name: str, source: str) -> Output:
        try:
            if not (updates and config.enable_lora):
                raise StartupError("an adapter needs enable_lora=True")
            digest = updates.read_adapter(name, source).digest
        except LockstepError as error:
            return Output(call_id, error=error)
        return Output(call_id, finish_reason="stop", weight_versions=(digest,))

    (config, snapshots), sending = connection.recv(), threading.Lock()
    try:
        with updatable_engine(config, deliver, snapshots=snapshots) as (engine, updates, _):
            connection.send((engine.limits, engine.executor.runner.decoder.kernels.description))
            while True:
                match connection.recv():
                    case "submit", requests:
                        engine.submit(requests)
                    case "cancel", request_ids:
                        engine.cancel(request_ids)
                    case "load_adapter", *arguments:
                        deliver([loaded(*arguments)])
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
