"""A program that a command runs in the background, and that cannot outlive the command.

It runs under a keeper, which is this module as a script. The keeper holds one end of a pipe, and
stops the program and its descendants when the other end closes, even if the command was killed.
"""

import json
import os
import socket
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

from lockstep.engine.errors import StartupError

_GRACE_S = 30


@dataclass(frozen=True)
class Child:
    """A running program, reached through its keeper."""

    name: str
    keeper: "subprocess.Popen[str]"  # its input, output and exit status are the program's
    log: Path

    def suspend(self) -> None:
        _each(psutil.Process.suspend, self._processes())

    def resume(self) -> None:
        _each(psutil.Process.resume, self._processes())

    def memory_bytes(self) -> int:
        """Of all its processes. A page that several share is counted once."""
        sizes: list[int] = []
        _each(lambda process: sizes.append(process.memory_full_info().pss), self._processes())
        return sum(sizes)

    def hear(self) -> Any:
        assert self.keeper.stdout is not None
        if line := self.keeper.stdout.readline():
            return json.loads(line)
        raise self.failure()

    def ask(self, message: Any) -> Any:
        """Send a JSON line to a program that converses, and return its answer."""
        with suppress(BrokenPipeError):  # `hear` will say why
            print(json.dumps(message), file=self.keeper.stdin, flush=True)
        return self.hear()

    def failure(self) -> StartupError:
        """The error to raise for a program that has ended."""
        status = self.keeper.wait()
        lines = self.log.read_text(errors="replace").strip().splitlines() or [f"status {status}"]
        if lines[-1].startswith("lockstep: "):
            return StartupError(lines[-1].removeprefix("lockstep: "))
        return StartupError("\n".join([f"{self.name} has ended. Its log closes:", *lines[-20:]]))

    def _processes(self) -> list[psutil.Process]:
        return psutil.Process(self.keeper.pid).children(recursive=True)


@contextmanager
def child(
    name: str, command: list[str], variables: Mapping[str, str], converses: bool = False
) -> Iterator[Child]:
    """Runs a program until the block ends. One that `converses` gets pipes for input and output."""
    theirs, ours = os.pipe()
    with (
        tempfile.NamedTemporaryFile(prefix="lockstep-", suffix=".log") as log,
        subprocess.Popen(
            [sys.executable, "-P", "-m", __name__, str(theirs), *command],
            env={**os.environ, **variables},
            stdin=subprocess.PIPE if converses else subprocess.DEVNULL,
            stdout=subprocess.PIPE if converses else log,
            stderr=log,
            text=True,
            pass_fds=[theirs],
            start_new_session=True,  # Ctrl-C is the command's to handle
        ) as keeper,
    ):
        try:
            yield Child(name, keeper, Path(log.name))
        finally:
            os.close(theirs)
            os.close(ours)
            keeper.wait()


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return int(probe.getsockname()[1])


def _each(action: Callable[[psutil.Process], object], processes: list[psutil.Process]) -> None:
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            action(process)


def _keep(pipe: int, command: list[str]) -> int:
    program = subprocess.Popen(command)
    family: list[psutil.Process] = []

    def stop_when_let_go() -> None:
        os.read(pipe, 1)
        family.extend(psutil.Process().children(recursive=True))
        _each(psutil.Process.resume, family)
        program.terminate()
        threading.Event().wait(_GRACE_S)
        program.kill()

    threading.Thread(target=stop_when_let_go, daemon=True).start()
    status = program.wait()
    _each(psutil.Process.kill, family)
    return status


if __name__ == "__main__":
    sys.exit(_keep(int(sys.argv[1]), sys.argv[2:]))
