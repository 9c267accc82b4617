"""The folders and processes around a Ray, tested without one."""

import re
import socket
import subprocess
import sys
import tempfile
import threading
from contextlib import contextmanager
from pathlib import Path

import psutil
import pytest

from lockstep.cluster.launch import head_watch
from lockstep.cluster.launch.local import ray_folder
from lockstep.cluster.launch.reaper import reaping

ROOT = Path(__file__).parents[2]


@contextmanager
def sleeper(**options):
    with subprocess.Popen(["sleep", "600"], **options) as process:
        try:
            yield process
        finally:
            process.kill()


@pytest.mark.parametrize("variable", ["TMPDIR", "RAY_TMPDIR"])
@pytest.mark.parametrize("letter", ["x", "é"])
def test_ray_s_sockets_fit_whatever_the_length_of_the_temporary_folder(
    monkeypatch, variable, letter
):
    session = "ray/session_2026-12-31_23-59-59_999999_4194304/sockets/plasma_store"
    monkeypatch.delenv("RAY_TMPDIR", raising=False)
    with tempfile.TemporaryDirectory(dir="/tmp") as base:
        for length in range(1, 100):
            (folder := Path(base, letter * length)).mkdir()
            monkeypatch.setenv(variable, str(folder))
            monkeypatch.setattr(tempfile, "tempdir", None)
            fits = len(bytes(folder / session)) <= 107
            assert ray_folder() == (str(folder) if fits else "/tmp")


def test_the_reaper_takes_only_the_processes_of_its_home(tmp_path):
    (home := tmp_path / "home").mkdir()
    with sleeper(env={"HOME": str(home)}) as ours, sleeper(env={"HOME": f"{home}2"}) as theirs:
        with reaping(str(home)):
            (home / "file").touch()
        assert ours.wait(60) == -9
        assert theirs.poll() is None
    assert not home.exists()


def test_a_worker_waits_for_a_silent_head_and_stops_with_a_stopped_one(monkeypatch):
    monkeypatch.setattr(head_watch, "_POLL_S", 0.01)
    timeouts, connect = [], socket.create_connection

    def connect_after_silence(*arguments, **options):
        if len(timeouts) < 10:
            timeouts.append(None)
            raise TimeoutError
        return connect(*arguments, **options)

    monkeypatch.setattr(socket, "create_connection", connect_after_silence)
    with sleeper() as raylet:
        with socket.create_server(("127.0.0.1", 0)) as head:
            arguments = psutil.Process(raylet.pid), *head.getsockname()
            threading.Thread(target=head_watch.follow_head, args=arguments, daemon=True).start()
            head.settimeout(60)
            for _ in range(5):
                head.accept()[0].close()
            assert raylet.poll() is None
        assert raylet.wait(60) == -9


GATEWAY = """
import asyncio, time
from lockstep.deployments.serve.gateway_watchdog import GatewayWatchdog

async def main():
    watchdog = GatewayWatchdog(600, "text")
    await asyncio.sleep(0.1)
    watchdog.timeout_s = 1
    await asyncio.sleep(1.5)
    print("alive", flush=True)
    time.sleep(600)

asyncio.run(main())
"""


def test_a_gateway_is_killed_when_its_loop_stops_and_not_before():
    command = [sys.executable, "-P", "-c", GATEWAY]
    result = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert (result.returncode, result.stdout) == (-9, "alive\n")
    assert "is lost: it has been silent for 1 s" in result.stderr


def test_one_module_holds_every_private_call_to_ray():
    private = re.compile(
        r"\b(ray|serve)(\.\w+)*\._[a-z]|ray\.experimental|\b_(internal|blocking)=|__internal_head__"
    )
    sources = [
        path for name in ("cluster", "deployments", "cli") for path in ROOT.glob(f"{name}/**/*.py")
    ]
    assert [path.name for path in sources if private.search(path.read_text())] == [
        "ray_internals.py"
    ]
