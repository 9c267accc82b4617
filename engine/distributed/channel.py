"""Small messages between a group's leader and its followers, over authenticated sockets."""

import os
import pickle
import secrets
import socket
import struct
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from multiprocessing import AuthenticationError
from multiprocessing.connection import Connection, answer_challenge, deliver_challenge
from typing import TypeVar, cast

from lockstep.engine.errors import StartupError

_JOIN_TIMEOUT_S = 600
_HANDSHAKE_S = 30
_POLL_S = 0.2

Value = TypeVar("Value")


@dataclass(frozen=True)
class Endpoint:
    """Where to connect, and the key to show there."""

    host: str
    port: int
    key: bytes = field(repr=False)


@dataclass(frozen=True)
class Channel:
    """One rank's sockets to its group. A dead peer's closes, so no wait for it hangs."""

    rank: int = 0
    size: int = 1
    leader_host: str = "127.0.0.1"
    peers: tuple[Connection, ...] = ()  # the followers in order, or on a follower, the leader

    def broadcast_bytes(self, content: bytes = b"") -> bytes:
        """Return the leader's `content` on every rank."""
        if self.rank > 0:
            return self.peers[0].recv_bytes()
        for peer in self.peers:
            peer.send_bytes(content)
        return content

    def broadcast_object(self, value: Value) -> Value:
        """Return the leader's `value` on every rank. The others' are ignored."""
        return cast(Value, pickle.loads(self.broadcast_bytes(pickle.dumps(value))))

    def all_gather_object(self, value: Value) -> list[Value]:
        """Return every rank's `value` on every rank."""
        if self.rank > 0:
            self.peers[0].send(value)
            return self.broadcast_object([])
        return self.broadcast_object([value, *(peer.recv() for peer in self.peers)])

    def with_ranks(self, ranks: range) -> "Channel":
        """On the leader: the same sockets, but only to those of `ranks` that follow it."""
        peers = tuple(self.peers[rank - 1] for rank in ranks if rank)
        return Channel(0, len(peers) + 1, self.leader_host, peers)

    def duplicate(self) -> "Channel":
        """A second channel between the same ranks, which all ask for it while this one is idle."""
        if self.size == 1:
            return self
        if self.rank > 0:
            return join(self.broadcast_object(Endpoint("", 0, b"")), self.rank, self.size)
        rendezvous = Rendezvous(self.leader_host)
        self.broadcast_object(rendezvous.endpoint)
        return rendezvous.await_followers(self.size, lambda rank: not self.peers[rank - 1].poll())

    def interrupt(self) -> None:
        """End every wait on it, here and on the peers. Unlike `close`, it is safe in any thread."""
        for peer in self.peers:
            with suppress(OSError), _socket_of(peer) as connected:
                connected.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        for peer in self.peers:
            peer.close()


class Rendezvous:
    """Where followers meet their leader. Its port is bound first, so groups never race for one."""

    def __init__(self, host: str) -> None:
        self._listener = listen_on(host)
        self._listener.settimeout(_POLL_S)
        self.endpoint = Endpoint(host, self._listener.getsockname()[1], secrets.token_bytes(32))

    def await_followers(
        self, size: int, is_alive: Callable[[int], bool] = lambda rank: True
    ) -> Channel:
        deadline = time.monotonic() + _JOIN_TIMEOUT_S
        followers: dict[int, Connection] = {}
        with self._listener:
            while len(followers) < size - 1:
                try:
                    peer = connection_of(self._listener.accept()[0], _HANDSHAKE_S)
                except TimeoutError:
                    if dead := [rank for rank in range(1, size) if not is_alive(rank)]:
                        raise died_while_starting(dead[0]) from None
                    if time.monotonic() > deadline:
                        raise
                    continue
                with suppress(AuthenticationError, EOFError, OSError):  # a stranger
                    authenticate_caller(peer, self.endpoint.key)
                    followers[peer.recv()] = peer
                    _set_timeout(peer, None)
        return Channel(
            0, size, self.endpoint.host, tuple(map(followers.__getitem__, range(1, size)))
        )


def listen_on(host: str) -> socket.socket:
    """On any free port."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    return socket.create_server((host, 0), family=family)


def join(endpoint: Endpoint, rank: int, size: int) -> Channel:
    leader = connect(endpoint)
    leader.send(rank)
    return Channel(rank, size, endpoint.host, (leader,))


def died_while_starting(rank: int) -> StartupError:
    return StartupError(f"rank {rank} died while starting: it may have run out of host memory")


def connect(endpoint: Endpoint, timeout_s: int | None = None) -> Connection:
    """A connection to a listener that has shown the key, and has been shown it."""
    connected = socket.create_connection((endpoint.host, endpoint.port), timeout_s)
    connection = connection_of(connected, timeout_s)
    answer_challenge(connection, endpoint.key)
    deliver_challenge(connection, endpoint.key)
    return connection


def authenticate_caller(connection: Connection, key: bytes) -> None:
    """The listener's side of `connect`."""
    deliver_challenge(connection, key)
    answer_challenge(connection, key)


def connection_of(connected: socket.socket, timeout_s: int | None = None) -> Connection:
    """One whose reads and writes raise `OSError` after `timeout_s`."""
    connected.setblocking(True)
    connected.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
    _set_timeout(connection := Connection(connected.detach()), timeout_s)
    return connection


def _set_timeout(connection: Connection, timeout_s: int | None) -> None:
    with _socket_of(connection) as connected:
        for option in socket.SO_RCVTIMEO, socket.SO_SNDTIMEO:
            connected.setsockopt(socket.SOL_SOCKET, option, struct.pack("ll", timeout_s or 0, 0))


def _socket_of(connection: Connection) -> socket.socket:
    return socket.socket(fileno=os.dup(connection.fileno()))
