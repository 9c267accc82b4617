"""An engine without Ray: this process leads, and any other ranks are its child processes."""

import pickle
import subprocess
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

from lockstep.engine import rendezvous
from lockstep.engine.config import EngineConfig
from lockstep.engine.errors import StartupError
from lockstep.engine.loop import Deliver, Engine
from lockstep.engine.rank import start_rank
from lockstep.engine.rendezvous import Membership

_HOST = "127.0.0.1"


@contextmanager
def local_engine(config: EngineConfig, deliver: Deliver) -> Iterator[Engine]:
    size = config.tensor_parallel_size
    with ExitStack() as stack:
        listener = stack.enter_context(rendezvous.listen(_HOST))
        port = listener.getsockname()[1]
        for rank in range(1, size):
            stack.enter_context(_follower(config, Membership(rank, _HOST, port, size)))
        engine = start_rank(config, Membership(0, _HOST, port, size), listener).lead()
        engine.start(deliver)
        stack.callback(engine.close)
        yield engine


@contextmanager
def _follower(config: EngineConfig, membership: Membership) -> Iterator[None]:
    """A fresh interpreter, so the caller's script needs no `__main__` guard. Ctrl-C spares it."""
    command = [sys.executable, "-P", "-m", __name__]
    with subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True) as process:
        try:
            assert process.stdin is not None
            pickle.dump((config, membership), process.stdin)
            process.stdin.close()
            yield
        finally:
            process.kill()


if __name__ == "__main__":
    with suppress(StartupError):  # the leader raises it too
        start_rank(*pickle.load(sys.stdin.buffer)).follow()
