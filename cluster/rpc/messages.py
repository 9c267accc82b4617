"""What a gateway and a group's leader say to each other. `codec` turns it into bytes."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from msgspec import Raw, Struct

from lockstep.cluster.rpc.gossip import Report
from lockstep.engine.devices.usage import ResourceUsage
from lockstep.engine.limits import ModelLimits
from lockstep.engine.request import Output, RemotePrefill
from lockstep.engine.runtime_state import Serving
from lockstep.engine.scheduling.scheduler import Load

HEARTBEAT_S = 0.5  # with nothing to say, each end still sends this often
PREFILL_PREFIX = "prefill-"  # of the ids of the groups that only compute prompts


class PackedRequest(NamedTuple):
    """A `Request`, less what the choices of a call share: those index its batch's `shared`."""

    id: str
    prompt: int
    params: int
    cache_salt: int
    choice: int
    generated: list[int]
    key_name: str
    second_segment: int
    images: int
    adapter: str
    weight_version: str
    claimed: list[int]
    prefill: RemotePrefill | None


class RequestBatch(Struct, tag=True):
    """All that goes to the leader. Its requests come before its cancellations."""

    shared: list[Raw] = []
    requests: list[PackedRequest] = []
    cancelled: list[str] = []
    reports: dict[str, Report] = {}  # by gateway


@dataclass(frozen=True)
class RankInfo:
    rank: int
    node: str
    pid: int
    stage: int = 0
    layers: tuple[int, int] = (0, 0)  # its first and its last


@dataclass(frozen=True)
class GroupInfo:
    """What never changes in a group's life."""

    config: dict[str, Any]  # the settings that it was started with
    max_num_seqs: int
    limits: ModelLimits
    ranks: list[RankInfo]
    fingerprint: str  # with equal weights, groups that share one can continue each other's replies
    dtype: str = "float32"  # that it computes in
    prefill_endpoint: tuple[str, int, bytes] | None = None  # where decoding groups reach it


class ReplicaStatus(NamedTuple):
    """A group's load and health, which every output batch brings up to date."""

    load: Load
    other_gateways_requests: int = 0
    is_draining: bool = False
    has_silent_rank: bool = False
    step_lag_s: float = 0.0
    resident_adapters: tuple[str, ...] = ()  # those in its slots


class Hello(Struct, tag=True):
    """The leader's first message."""

    info: GroupInfo
    status: ReplicaStatus
    serving: Serving


class Scheduled(Struct, tag=True):
    """Names the requests about to run, so that a gateway knows which may have killed a group."""

    request_ids: list[str]


class OutputBatch(Struct, tag=True):
    """What the leader has gained for one gateway since the last."""

    status: ReplicaStatus
    outputs: list[Output] = []
    cache_changes: dict[bytes, bool] = {}  # is this prefix now cached?
    reports: dict[str, Report] = {}  # by gateway
    serving: Serving | None = None  # if it has changed
    usage: list[ResourceUsage] = []  # likewise, by rank


Message = RequestBatch | Hello | Scheduled | OutputBatch
