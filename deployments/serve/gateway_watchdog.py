"""Kills a gateway whose event loop has stopped, so that its sockets close and Serve replaces it.

Serve would take minutes: three health checks must time out, and then the drain timeout. The
watchdog is this module as a script, in a process of its own, since the whole gateway may be frozen.
"""

import asyncio
import logging
import os
import select
import signal
import subprocess
import sys
from contextlib import suppress

from lockstep.engine.logs import LogFormat, configure_logs

_HEARTBEAT_S = 0.25


class GatewayWatchdog:
    """Sends heartbeats from the running event loop. Each carries the timeout, which may change."""

    def __init__(self, timeout_s: float, log_format: LogFormat) -> None:
        self.timeout_s = timeout_s
        command = [sys.executable, "-P", "-m", __name__, str(os.getpid()), log_format]
        self._process = subprocess.Popen(command, stdin=subprocess.PIPE)
        self._heartbeats = asyncio.create_task(self._beat())

    async def _beat(self) -> None:
        assert self._process.stdin is not None
        with self._process.stdin as pipe:
            os.set_blocking(pipe.fileno(), False)
            while self._process.poll() is None:
                with suppress(OSError):  # the watchdog's own trouble must not stop the gateway
                    os.write(pipe.fileno(), b"%f\n" % self.timeout_s)
                await asyncio.sleep(_HEARTBEAT_S)


def _watch(gateway: int) -> None:
    """Counts silent waits and not the clock, so a machine that sleeps and wakes raises no alarm."""
    silent_s, timeout_s = 0.0, float("inf")
    while silent_s < timeout_s:
        if not select.select([sys.stdin], [], [], _HEARTBEAT_S)[0]:
            silent_s += _HEARTBEAT_S
        elif heartbeats := os.read(sys.stdin.fileno(), 2**20).split():  # all that a pipe holds
            silent_s, timeout_s = 0.0, float(heartbeats[-1])
        else:
            return
    if os.getppid() == gateway:
        logging.getLogger("lockstep").error(
            "Gateway %d is lost: it has been silent for %g s", gateway, timeout_s
        )
        os.kill(gateway, signal.SIGKILL)


if __name__ == "__main__":
    configure_logs("error", "json" if sys.argv[2] == "json" else "text")
    _watch(int(sys.argv[1]))
