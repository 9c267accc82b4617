"""Seeds Hypothesis, and has every engine's follower ranks start quickly."""

import multiprocessing
from contextlib import contextmanager
from types import SimpleNamespace

import pytest
from hypothesis import settings

from lockstep.engine.client import local

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def forked_followers(monkeypatch):
    """A follower forks from a process that has PyTorch loaded, which saves it seconds."""
    processes = multiprocessing.get_context("forkserver")
    processes.set_forkserver_preload(["pytest", local.__name__])

    followers = SimpleNamespace(target=local._follow, pids=[])

    @contextmanager
    def follower(*arguments):
        process = processes.Process(target=followers.target, args=arguments)
        process.start()
        followers.pids.append(process.pid)
        try:
            yield process.is_alive
        finally:
            process.kill()
            process.join()

    monkeypatch.setattr(local, "_follower", follower)
    return followers
