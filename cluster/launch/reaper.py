"""Removes a private Ray's home folder and its processes, however the command that began it ends.

The reaper is this module as a script, and acts when its input closes. Ray's workers outlive the
raylet and so leave the process tree: they are known by the `HOME` that only they inherited.
"""

import shutil
import signal
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import psutil


@contextmanager
def reaping(home: str) -> Iterator[None]:
    """Removes `home` and its processes on leaving. Enter before it is in the environment."""
    command = [sys.executable, "-P", "-m", __name__, home]
    with subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True):
        yield


def _kill_those_with(home: str) -> bool:
    """Kills those with this `HOME`, and says if there were any: one may have started another."""
    were_any = False
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            if process.environ().get("HOME") == home:
                process.kill()
                were_any = True
    return were_any


def _reap(home: str) -> None:
    sys.stdin.read()
    for _ in range(100):  # a process that is stuck in a driver may never die
        if not _kill_those_with(home):
            break
    shutil.rmtree(home, ignore_errors=True)


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # a service manager signals every process
    _reap(sys.argv[1])
