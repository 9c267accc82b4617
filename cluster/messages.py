"""What a gateway and a group's leader say to each other."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from lockstep.engine.request import Output, Request
from lockstep.engine.scheduling.scheduler import Load

LONGEST_SILENCE_S = 0.5  # with nothing to say, each end still sends this often


class Notice(NamedTuple):
    """What one gateway tells the others, by way of the leaders. The higher serial is newer."""

    serial: int
    content: Any


@dataclass
class Order:
    """To the leader. Its requests come before its cancellations."""

    requests: list[Request] = field(default_factory=list)
    cancelled: list[str] = field(default_factory=list)
    notices: dict[str, Notice] = field(default_factory=dict)  # by gateway


class Receipt(NamedTuple):
    """It leaves before the requests can run, so a gateway knows which may have killed a group."""

    request_ids: list[str]


@dataclass
class Mail:
    outputs: dict[str, Output] = field(default_factory=dict)  # by request
    cache_changes: dict[bytes, bool] = field(default_factory=dict)  # is this prefix now cached?
    notices: dict[str, Notice] = field(default_factory=dict)  # by gateway


class Standing(NamedTuple):
    """It goes with each `Mail`."""

    load: Load
    other_gateways_requests: int
    is_draining: bool
