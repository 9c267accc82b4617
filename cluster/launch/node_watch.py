"""Notices the faults that a private Ray never recovers from, and would only wait on."""

import os
import signal
import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from lockstep.engine.errors import UnavailableError

_VITAL_PROCESSES = ("raylet", "gcs_server")  # nothing restarts these
_WATCH_S = 0.5


class NodeWatch:
    """Watches the Ray that this process has started, whose node is at the loopback `address`."""

    def __init__(self, address: str) -> None:
        self._address = address
        self._vital: dict[str, psutil.Process] = {}
        for child in psutil.Process().children():
            with suppress(psutil.NoSuchProcess):
                if child.name() in _VITAL_PROCESSES:
                    self._vital[child.name()] = child

    def require_working(self) -> None:
        if fault := self._fault():
            raise UnavailableError(fault) from None

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Interrupts the main thread on a fault: nothing else ends a call that waits for Ray."""
        is_over, main = threading.Event(), threading.get_ident()

        def watch() -> None:
            while not is_over.wait(_WATCH_S):
                if self._fault():
                    signal.pthread_kill(main, signal.SIGINT)
                    return

        threading.Thread(target=watch, name="lockstep-ray-watch", daemon=True).start()
        try:
            yield
        except BaseException:
            is_over.set()
            self.require_working()
            raise
        finally:
            is_over.set()

    def _fault(self) -> str | None:
        for name, process in self._vital.items():
            if not _is_alive(process):
                logs = Path(os.environ["RAY_TMPDIR"], "ray", "session_latest", "logs")
                return f"Ray's {name} has died: its log is in {logs}"
        # Each of Ray's processes chooses as it starts: ::1 if only IPv6 is there, else 127.0.0.1.
        if _is_ipv6_only() != (self._address == "::1") and self._has_unreachable_worker():
            return (
                "Ray cannot reach its new workers, since this machine has gained or lost IPv4: "
                "start again, once the network is up"
            )
        return None

    def _has_unreachable_worker(self) -> bool:
        with suppress(psutil.Error):
            listening = map(_listening_addresses, self._vital["raylet"].children())
            return any(each and self._address not in each for each in listening)
        return False


def _is_alive(process: psutil.Process) -> bool:
    with suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False


def _is_ipv6_only() -> bool:
    """By the rule of `AI_ADDRCONFIG`, which counts even a link-local address."""
    addresses = (each for held in psutil.net_if_addrs().values() for each in held)
    families = {each.family for each in addresses if each.address not in ("127.0.0.1", "::1")}
    return socket.AF_INET6 in families and socket.AF_INET not in families


def _listening_addresses(process: psutil.Process) -> set[str]:
    listeners = (it for it in process.net_connections("tcp") if it.status == psutil.CONN_LISTEN)
    return {each.laddr[0].removeprefix("::ffff:") for each in listeners if each.laddr}
