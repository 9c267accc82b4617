"""A prefill replica with no Ray, in a process of its own, so that it can have several ranks."""

import multiprocessing
import os
import signal
from contextlib import contextmanager, suppress

from lockstep.engine.disaggregation.prefiller import Prefiller
from support.engines import driving


@contextmanager
def prefill_process(folder, **settings):
    """Gives its endpoint and its leader's process id."""
    processes = multiprocessing.get_context("forkserver")
    ours, theirs = processes.Pipe()
    process = processes.Process(target=_serve, args=(theirs, folder, settings))
    process.start()
    theirs.close()
    try:
        yield ours.recv(), process.pid
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.join()


def _serve(parent, folder, settings):
    os.setsid()
    with driving(folder, **settings) as driver:
        parent.send(Prefiller(driver.leader, driver.engine, "127.0.0.1").endpoint)
        parent.recv()
