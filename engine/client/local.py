"""An engine without Ray: this process leads, and any other ranks are its child processes."""

import os
import pickle
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

from lockstep.engine.config import EngineConfig
from lockstep.engine.core.fingerprint import weight_version
from lockstep.engine.core.loop import Deliver, Engine
from lockstep.engine.core.rank import Rank
from lockstep.engine.core.start import start_rank
from lockstep.engine.devices.discovery import count_gpus, with_device
from lockstep.engine.distributed.channel import Endpoint, Rendezvous, join
from lockstep.engine.errors import StartupError
from lockstep.engine.runtime_state import RuntimeState
from lockstep.engine.updates.leader import Updates
from lockstep.engine.updates.worker import UpdateWorker


class LocalEngine(NamedTuple):
    engine: Engine
    updates: Updates | None  # if the settings let its adapters or weights change
    leader: Rank


@contextmanager
def local_engine(config: EngineConfig, deliver: Deliver, one_gpu: bool = False) -> Iterator[Engine]:
    """A running engine. With `one_gpu` all ranks share the first, which only tests NCCL."""
    with updatable_engine(config, deliver, one_gpu) as started:
        yield started.engine


@contextmanager
def updatable_engine(
    config: EngineConfig, deliver: Deliver, one_gpu: bool = False, snapshots: str | None = None
) -> Iterator[LocalEngine]:
    """`snapshots` is a folder for copies of adapters and weights. By default, a temporary one."""
    size = config.world_size
    config = with_device(config, 1 if one_gpu else size, count_gpus())
    with ExitStack() as stack:
        rendezvous = Rendezvous("127.0.0.1")
        is_alive = {
            rank: stack.enter_context(_follower(config, rendezvous.endpoint, rank, one_gpu))
            for rank in range(1, size)
        }
        channel = rendezvous.await_followers(size, lambda rank: is_alive[rank]())
        leader, worker = start_rank(config, channel, ranks_on_host=size), None
        if config.changes_at_run_time:
            root = Path(snapshots or stack.enter_context(TemporaryDirectory(prefix="lockstep-")))
            worker = UpdateWorker(leader, channel.broadcast_object(root))
        engine = leader.lead()
        stack.callback(lambda: leader.abort() if engine.failure else leader.leave())
        engine.start(deliver)
        stack.callback(engine.close)
        updates = None
        if worker:
            updates = Updates(
                worker, engine, weight_version(config, leader.checkpoint), RuntimeState()
            )
            updates.apply(RuntimeState())
        yield LocalEngine(engine, updates, leader)


@contextmanager
def _follower(
    config: EngineConfig, endpoint: Endpoint, rank: int, one_gpu: bool
) -> Iterator[Callable[[], bool]]:
    """Gives a function that tells whether it lives.

    It is a fresh interpreter, so the caller's script needs no `__main__` guard.
    """
    command = [sys.executable, "-P", "-m", __name__]
    with subprocess.Popen(command, stdin=subprocess.PIPE) as process:
        try:
            assert process.stdin is not None
            pickle.dump((config, endpoint, rank, one_gpu), process.stdin)
            process.stdin.close()
            yield lambda: process.poll() is None
        finally:
            process.kill()


def _follow(config: EngineConfig, endpoint: Endpoint, rank: int, one_gpu: bool) -> None:
    size = config.world_size
    if one_gpu:  # NCCL refuses two ranks on one GPU, unless it takes them to be on two hosts
        os.environ["NCCL_HOSTID"] = f"lockstep-rank-{rank}"
    with suppress(StartupError):  # the leader raises it too
        channel = join(endpoint, rank, size)
        started = start_rank(config, channel, ranks_on_host=size, gpu_index=0 if one_gpu else rank)
        if config.changes_at_run_time:
            UpdateWorker(started, channel.broadcast_object(Path())).follow()
        else:
            started.follow()


if __name__ == "__main__":
    _follow(*pickle.load(sys.stdin.buffer))
