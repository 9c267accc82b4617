"""Where the ranks of a group meet."""

import socket
from dataclasses import dataclass


@dataclass(frozen=True)
class Membership:
    """A rank's place in its group and on its host."""

    rank: int = 0
    leader_host: str = "127.0.0.1"
    leader_port: int = 0
    ranks_on_host: int = 1  # of every group: they divide the host's cores and memory


def listen(host: str) -> socket.socket:
    """The leader binds a free port before anyone is told of it, so groups never race for one."""
    return socket.create_server(
        (host, 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET
    )
