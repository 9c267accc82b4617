"""What the leaders of a decoding and a prefill replica say, on a connection for each prompt.

    decoder: `Request`              prefiller: None until it has computed it, then `True`
    decoder: `Wanted`, in its turn  prefiller: None until it has staged the blocks, then `Offer`

Then the ranks of both meet. Either side gives up by closing the connection.
"""

from collections.abc import Callable
from concurrent.futures import Future, wait
from multiprocessing.connection import Connection
from typing import Any, NamedTuple, TypeVar

from lockstep.engine.distributed.shard import Shard
from lockstep.engine.kv_cache.block_pool import Name
from lockstep.engine.worker.kv_transfer import Transfer

Result = TypeVar("Result")
_HEARTBEAT_S = 0.25


class Wanted(NamedTuple):
    """The prompt's blocks, how many of them the decoder has, and the shards of its ranks."""

    names: list[Name]
    known_blocks: int
    shards: list[Shard]


class Offer(NamedTuple):
    names: list[list[Name]]  # for each pool
    tokens: int  # that the decoder gains
    weight_version: str
    transfer: Transfer


def with_heartbeats(
    connection: Connection, work: Future[Result], is_stalled: Callable[[], bool]
) -> Result:
    while not wait([work], _HEARTBEAT_S).done:
        if is_stalled():
            raise TimeoutError
        connection.send(None)
    return work.result()


def next_answer(connection: Connection, is_wanted: Callable[[], bool] = lambda: True) -> Any:
    """The next message but for heartbeats, or None once it is no longer wanted."""
    while (answer := connection.recv()) is None and is_wanted():
        pass
    return answer
