"""The command holds the listening socket, and lends it to each gateway.

So gateways share the port with nobody else, and callers wait in its queue while one is replaced.
"""

import socket
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from lockstep.engine.errors import StartupError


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
    """Gives the path to `borrow` from, in a folder that only this user may enter."""

    def lend() -> None:
        while desk.fileno() >= 0:
            with suppress(OSError), desk.accept()[0] as borrower:
                socket.send_fds(borrower, [b"."], [held.fileno()])

    with (
        tempfile.TemporaryDirectory(prefix="lockstep-") as folder,
        socket.socket(socket.AF_UNIX) as desk,
    ):
        desk.bind(path := str(Path(folder, "port")))
        desk.listen()
        threading.Thread(target=lend, name="lockstep-port", daemon=True).start()
        yield path


def borrow(path: str) -> socket.socket:
    with socket.socket(socket.AF_UNIX) as desk:
        desk.connect(path)
        _, (descriptor,), _, _ = socket.recv_fds(desk, 1, 1)
    return socket.socket(fileno=descriptor)
