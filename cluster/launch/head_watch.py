"""A script that stops a worker's Ray once the head's has been stopped.

Over SSH, `ray down` stops only the head. A stopped head refuses connections, whereas one that is
busy or cut off is silent, and a worker does well to wait for that one.
"""

import socket
import sys
import time
from contextlib import suppress

import psutil

_POLL_S = 2.0
_REFUSALS = 3


def follow_head(raylet: psutil.Process, host: str, port: int) -> None:
    """Returns when the raylet has ended, by itself or with the head."""
    refusals = 0
    while refusals < _REFUSALS:
        time.sleep(_POLL_S)
        if not raylet.is_running():
            return
        refusals = refusals + 1 if _refuses(host, port) else 0
    with suppress(psutil.NoSuchProcess):
        for process in [raylet, *raylet.children(recursive=True)]:
            with suppress(psutil.NoSuchProcess):
                process.kill()  # asked politely, each would first wait for the head


def _refuses(host: str, port: int) -> bool:
    try:
        socket.create_connection((host, port), timeout=10).close()
    except OSError as error:
        return isinstance(error, ConnectionRefusedError)
    return False


def find_raylet(host: str, port: int) -> psutil.Process | None:
    """The raylet that has joined this head: a machine may be in other clusters too."""
    for process in psutil.process_iter(["name", "cmdline"]):
        has_joined = f"--gcs-address={host}:{port}" in (process.info["cmdline"] or ())
        if process.info["name"] == "raylet" and has_joined:
            return process
    return None


if __name__ == "__main__":
    head = sys.argv[1], int(sys.argv[2])
    if found := find_raylet(*head):
        follow_head(found, *head)
