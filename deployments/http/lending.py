"""The command holds the listening socket, and lends it to each gateway.

So gateways share the port with nobody else, and callers wait in its queue while one is replaced.
"""

import os
import secrets
import socket
import struct
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from lockstep.engine.errors import StartupError

_PEER = struct.Struct("iII")  # a process, its user and its group


@contextmanager
def bound(host: str, port: int) -> Iterator[socket.socket]:
    """It refuses callers until someone listens on it."""
    with socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET) as held:
        held.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, True)
        try:
            held.bind((host, port))
        except OSError as error:
            raise StartupError(
                f"cannot listen on port {port} of {host}: {error.strerror}"
            ) from error
        yield held


@contextmanager
def lending(held: socket.socket) -> Iterator[str]:
    """Gives the name to `borrow` from. Only this user's processes may."""

    def lend() -> None:
        while desk.fileno() >= 0:
            with suppress(OSError), desk.accept()[0] as borrower:
                credentials = borrower.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _PEER.size)
                if _PEER.unpack(credentials)[1] == os.geteuid():
                    socket.send_fds(borrower, [b"."], [held.fileno()])

    with socket.socket(socket.AF_UNIX) as desk:
        desk.bind(name := f"\0lockstep-{secrets.token_hex(16)}")  # abstract: it leaves no file
        desk.listen()
        threading.Thread(target=lend, name="lockstep-port", daemon=True).start()
        yield name


def borrow(name: str) -> socket.socket:
    with socket.socket(socket.AF_UNIX) as desk:
        desk.connect(name)
        _, (descriptor,), _, _ = socket.recv_fds(desk, 1, 1)
    return socket.socket(fileno=descriptor)
