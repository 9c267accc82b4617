"""Starts a group's ranks all together or not at all, and tells each why.

A rank may be waiting inside NCCL when another fails, and nothing but a timeout would end that wait.
So whatever needs the other ranks runs on a thread of its own, while its caller listens for their
outcomes on a second channel.
"""

import logging
import threading
from collections.abc import Callable
from contextlib import closing, suppress
from multiprocessing.connection import Connection, Pipe, wait
from typing import Generic, TypeVar

import torch

from lockstep.engine.distributed.channel import Channel, died_while_starting
from lockstep.engine.distributed.world import abort_collectives
from lockstep.engine.errors import StartupError

logger = logging.getLogger(__name__)

Loaded = TypeVar("Loaded")
Result = TypeVar("Result")

_UNWINDING_S = 3
_DYING_S = 0.5


def start_together(
    channel: Channel, load: Callable[[], Loaded], join: Callable[[Loaded], Result]
) -> Result:
    """Run `load` and then `join`, on every rank. If either fails on one, all raise its error.

    `load` needs no other rank. It runs on this thread, where Ctrl-C can end it, and all ranks have
    finished it before any begins to `join`.
    """
    with closing(channel.duplicate()) as watch:
        loading = _Part(watch, load)
        loading.run()
        loaded = loading.agreed_result()

        joining = _Part(watch, lambda: join(loaded))
        if channel.size == 1:
            joining.run()
            return joining.agreed_result()
        worker = threading.Thread(target=joining.run, name="lockstep-start", daemon=True)
        worker.start()
        try:
            return joining.agreed_result()
        except BaseException:
            joining.is_abandoned = True
            channel.interrupt()
            abort_collectives()
            worker.join(_UNWINDING_S)
            abort_collectives()  # a group that was still forming the first time
            raise


class _Part(Generic[Result]):
    """Work that each rank does, and whose outcome it sends to the leader: an error, or None."""

    def __init__(self, watch: Channel, work: Callable[[], Result]) -> None:
        self.is_abandoned = False
        self._watch, self._work = watch, work
        self._failure: StartupError | None = None
        self._has_ended, self._to_self = Pipe(duplex=False)

    def run(self) -> None:
        where = f" on rank {self._watch.rank}" if self._watch.size > 1 else ""
        try:
            self._result = self._work()
        except StartupError as error:
            self._failure = error
        except torch.OutOfMemoryError:
            self._failure = StartupError(
                f"the GPU ran out of memory{where}: lower --gpu-memory-utilization, "
                "--max-num-batched-tokens or --max-num-seqs, or raise --tp"
            )
        except Exception as error:
            if not self.is_abandoned:  # else it is only the echo of another rank's failure
                logger.exception("Start-up failed%s", where)
            self._failure = StartupError(f"start-up failed{where}: {type(error).__name__}: {error}")
        with suppress(OSError):  # another rank has failed first
            if self._watch.rank:
                self._watch.peers[0].send(self._failure)
            else:
                self._to_self.send(None)

    def agreed_result(self) -> Result:
        """This rank's, once every rank has one."""
        watch = self._watch
        if failure := _outcome(watch.peers[0], 0) if watch.rank else self._verdict():
            raise failure
        return self._result

    def _verdict(self) -> StartupError | None:
        """On the leader: wait for the first failure, or for every success, and tell the others."""
        awaited = dict(enumerate(self._watch.peers, start=1)) | {0: self._has_ended}
        failure = None
        while awaited and failure is None:
            ready = wait(list(awaited.values()))
            # A follower goes first, since its death may be what the leader's own error is about.
            rank = next(rank for rank, connection in awaited.items() if connection in ready)
            connection = awaited.pop(rank)
            failure = _outcome(connection, rank) if rank else self._failure
            if not rank and failure and awaited:  # a dying process closes its sockets one by one
                ready = wait(list(awaited.values()), _DYING_S)
                others = (_outcome(it, rank) for rank, it in awaited.items() if it in ready)
                failure = next(filter(None, others), failure)
        for peer in self._watch.peers:
            with suppress(OSError):
                peer.send(failure)
        return failure


def _outcome(connection: Connection, rank: int) -> StartupError | None:
    try:
        failure: StartupError | None = connection.recv()
    except (EOFError, OSError):
        return died_while_starting(rank)
    return failure
