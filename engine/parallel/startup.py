"""Starts a group's ranks all together or not at all, and tells each why.

A rank may be waiting inside NCCL when another fails, and nothing but a timeout would end that wait.
So the work runs on a thread of its own, while its caller listens on a second channel.
"""

import logging
import threading
from collections.abc import Callable
from contextlib import closing, suppress
from multiprocessing.connection import Connection, Pipe, wait
from typing import TypeVar

import torch

from lockstep.engine.errors import StartupError
from lockstep.engine.parallel.channel import Channel
from lockstep.engine.parallel.distributed import abort_collectives

logger = logging.getLogger(__name__)

Started = TypeVar("Started")

_UNWINDING_S = 3


def start_together(channel: Channel, start: Callable[[], Started]) -> Started:
    """Every rank calls this. If `start` fails on one, all raise its error within seconds."""
    if channel.size == 1:
        return _explained(start, channel)
    started: list[Started] = []
    is_over = threading.Event()
    own_outcome, to_self = Pipe(duplex=False)
    with closing(channel.duplicate()) as watch:

        def work() -> None:
            failure = None
            try:
                started.append(_explained(start, channel, is_over.is_set))
            except StartupError as error:
                failure = error
            with suppress(OSError):  # another rank has failed first
                (watch.peers[0] if channel.rank else to_self).send(failure)

        worker = threading.Thread(target=work, name="lockstep-start", daemon=True)
        worker.start()
        failure = _outcome(watch.peers[0], 0) if channel.rank else _verdict(watch, own_outcome)
    if failure is None:
        return started[0]

    is_over.set()
    channel.interrupt()
    # Aborting can itself wait, on a graph that holds a collective.
    aborter = threading.Thread(target=abort_collectives, daemon=True)
    aborter.start()
    for thread in (aborter, worker):
        thread.join(_UNWINDING_S)
    raise failure


def _verdict(watch: Channel, own_outcome: Connection) -> StartupError | None:
    """On the leader: wait for the first failure, or for every success, and tell the followers."""
    awaited = dict(enumerate(watch.peers, start=1)) | {0: own_outcome}
    failure = None
    while awaited and failure is None:
        ready = wait(list(awaited.values()))
        # A follower goes first, since its death may be what the leader's own error is about.
        rank = next(rank for rank, connection in awaited.items() if connection in ready)
        failure = _outcome(awaited.pop(rank), rank)
    for peer in watch.peers:
        with suppress(OSError):
            peer.send(failure)
    return failure


def _outcome(connection: Connection, rank: int) -> StartupError | None:
    try:
        failure: StartupError | None = connection.recv()
    except (EOFError, OSError):
        return StartupError(f"rank {rank} died while starting: it may have run out of host memory")
    return failure


def _explained(
    start: Callable[[], Started], channel: Channel, is_over: Callable[[], bool] = lambda: False
) -> Started:
    """Whatever goes wrong becomes a `StartupError`, which can be sent to the other ranks."""
    where = f" on rank {channel.rank}" if channel.size > 1 else ""
    try:
        return start()
    except StartupError:
        raise
    except torch.OutOfMemoryError as error:
        raise StartupError(
            f"the GPU ran out of memory{where}: lower --gpu-memory-utilization, "
            "--max-num-batched-tokens or --max-num-seqs, or raise --tp"
        ) from error
    except Exception as error:
        if not is_over():  # else it is only the echo of another rank's failure
            logger.exception("Start-up failed%s", where)
        raise StartupError(f"start-up failed{where}: {type(error).__name__}: {error}") from error
