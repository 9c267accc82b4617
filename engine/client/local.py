"""An engine without Ray: this process leads, and any other ranks are its child processes."""

import os
import pickle
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress

from lockstep.engine.config import EngineConfig
from lockstep.engine.core.loop import Deliver, Engine
from lockstep.engine.core.rank import start_rank
from lockstep.engine.devices.discovery import count_gpus, with_device
from lockstep.engine.distributed.channel import Endpoint, Rendezvous, join
from lockstep.engine.errors import StartupError


@contextmanager
def local_engine(config: EngineConfig, deliver: Deliver, one_gpu: bool = False) -> Iterator[Engine]:
    """A running engine. With `one_gpu` all ranks share the first, which only tests NCCL."""
    size = config.tensor_parallel_size
    config = with_device(config, 1 if one_gpu else size, count_gpus())
    with ExitStack() as stack:
        rendezvous = Rendezvous("127.0.0.1")
        is_alive = {
            rank: stack.enter_context(_follower(config, rendezvous.endpoint, rank, one_gpu))
            for rank in range(1, size)
        }
        channel = rendezvous.await_followers(size, lambda rank: is_alive[rank]())
        leader = start_rank(config, channel, ranks_on_host=size)
        engine = leader.lead()
        stack.callback(lambda: leader.abort() if engine.failure else leader.leave())
        engine.start(deliver)
        stack.callback(engine.close)
        yield engine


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
    size = config.tensor_parallel_size
    if one_gpu:  # NCCL refuses two ranks on one GPU, unless it takes them to be on two hosts
        os.environ["NCCL_HOSTID"] = f"lockstep-rank-{rank}"
    with suppress(StartupError):  # the leader raises it too
        start_rank(
            config,
            join(endpoint, rank, size),
            ranks_on_host=size,
            gpu_index=0 if one_gpu else rank,
        ).follow()


if __name__ == "__main__":
    _follow(*pickle.load(sys.stdin.buffer))
