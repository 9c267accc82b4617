"""What a leader tells the other ranks of its group, once they have all started."""

from msgspec import Struct, msgpack

from lockstep.engine.distributed.channel import Channel
from lockstep.engine.kv_cache.block_pool import BlockMove
from lockstep.engine.scheduling.step import Span


class ExecuteModel(Struct, tag=True, array_like=True):
    """A step as every rank sees it. Its rows are the spans' positions, end to end."""

    spans: list[Span]
    logit_rows: list[list[int]]  # groups of rows whose logits are wanted
    is_draft: bool = False  # whether the draft head runs it
    moves: list[BlockMove] = []
    # Earlier stages run ahead of the leader, so cannot get these from it by a collective.
    tokens: list[int] | None = None
    image_features: bytes = b""


class StageBlocks(Struct, tag=True, array_like=True):
    """Copy blocks out of the cache to be sent to another replica, or else in, once received."""

    is_outgoing: bool
    blocks: list[list[int]]  # for each pool. A received one that is not wanted has `NO_BLOCK`
    moves: list[BlockMove]


class LoadWeights(Struct, tag=True, array_like=True):
    """Replace the weights with those that every rank has been given to check."""


class Shutdown(Struct, tag=True, array_like=True):
    """Leave the group."""


Command = ExecuteModel | StageBlocks | LoadWeights | Shutdown

_DECODER = msgpack.Decoder(Command)


def send_command(channel: Channel, command: Command) -> None:
    if channel.size > 1:
        channel.broadcast_bytes(msgpack.encode(command))


def receive_command(channel: Channel) -> Command:
    """The leader's next command. One that has gone counts as having said `Shutdown`."""
    try:
        command: Command = _DECODER.decode(channel.broadcast_bytes())
    except EOFError:
        return Shutdown()
    return command
