"""One listening socket for all of a server's processes on a machine.

The first binds it, and each that holds it passes it to newcomers over a Unix socket. So they share
one queue of connections, which loses nothing when one of them leaves. `SO_REUSEPORT` would reset
those queued for the leaver, and let any other server in.
"""

import os
import socket
import struct
import threading
import time
from contextlib import ExitStack, suppress
from hashlib import sha256

from lockstep.engine.errors import StartupError

_PEER = struct.Struct("iII")  # a process, its user and its group
_ATTEMPTS = 100
_RETRY_S = 0.05
_CLOSE_CHECK_S = 1.0

_Sockets = tuple[socket.socket, socket.socket]  # the port's, and the one on which it is passed on


class SharedPort:
    """A hold on the port, which stays bound until its last holder has closed it or died.

    Only this user's processes that give the same `server_id` share it. The constructor blocks.
    """

    def __init__(self, host: str, port: int, server_id: str) -> None:
        self._address = host, port
        digest = sha256(f"{server_id} {host} {port}".encode()).hexdigest()
        name = f"\0lockstep-{digest}"  # abstract: it leaves no file, and has the scope of a port
        for _ in range(_ATTEMPTS):  # the last holder may be leaving, or the first arriving
            if sockets := _bind_first(name, host, port) or _receive(name):
                break
            time.sleep(_RETRY_S)
        else:
            raise _cannot_listen(host, port, "the process that holds it does not share it")
        self.socket, self._handover = sockets
        self.socket.setblocking(False)  # for every holder: they have one open file
        self._handover.settimeout(_CLOSE_CHECK_S)
        threading.Thread(target=self._pass_on, name="lockstep-port", daemon=True).start()

    @property
    def is_listening(self) -> bool:
        """Whether any holder has called `listen`. Until then, callers are refused."""
        return bool(self.socket.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN))

    def listen(self) -> None:
        """Starts to queue callers. Of two servers that bound the port together, the later fails."""
        try:
            self.socket.listen(socket.SOMAXCONN)
        except OSError as error:
            raise _cannot_listen(*self._address, error.strerror) from error

    def close(self) -> None:
        self._handover.close()
        self.socket.close()

    def _pass_on(self) -> None:
        while self._handover.fileno() >= 0:
            with suppress(OSError), self._handover.accept()[0] as peer:
                if _is_this_user(peer):
                    socket.send_fds(peer, [b"."], [self.socket.fileno(), self._handover.fileno()])


def require_free(host: str, port: int) -> None:
    _bind(host, port).close()


def _bind(host: str, port: int) -> socket.socket:
    bound = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET)
    bound.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, True)
    try:
        bound.bind((host, port))
    except OSError as error:
        bound.close()
        raise _cannot_listen(host, port, error.strerror) from error
    return bound


def _bind_first(name: str, host: str, port: int) -> _Sockets | None:
    """Binds both sockets. None if another process was first."""
    with ExitStack() as on_failure:
        handover = on_failure.enter_context(socket.socket(socket.AF_UNIX))
        try:
            handover.bind(name)
        except OSError:
            return None
        handover.listen()
        bound = _bind(host, port)
        on_failure.pop_all()
    return bound, handover


def _receive(name: str) -> _Sockets | None:
    """Both sockets, from a process that holds them. None if none gave them."""
    with suppress(ConnectionError), socket.socket(socket.AF_UNIX) as holder:
        holder.connect(name)
        if _is_this_user(holder) and (descriptors := socket.recv_fds(holder, 1, 2)[1]):
            return socket.socket(fileno=descriptors[0]), socket.socket(fileno=descriptors[1])
    return None


def _is_this_user(peer: socket.socket) -> bool:
    _, user, _ = _PEER.unpack(peer.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _PEER.size))
    return bool(user == os.geteuid())


def _cannot_listen(host: str, port: int, cause: str | None) -> StartupError:
    return StartupError(f"cannot listen on port {port} of {host}: {cause}")
