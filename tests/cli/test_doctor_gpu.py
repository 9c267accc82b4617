"""How `lockstep doctor --gpu` runs its stages. `tests/gpu/test_doctor.py` runs the real ones."""

import json
import signal

import psutil
import pytest

from lockstep.cli.doctor.gpu.sizes import Sizes
from lockstep.cli.doctor.gpu.stages import Stage, StageRunner
from lockstep.cli.main import main
from support.servers import is_gone, wait_until

STAGES = """
import ctypes, os, pathlib, signal, subprocess, sys, time
from lockstep.cli.client.child import child

def failing(sizes):
    yield "wrong", lambda: 1 / 0
    yield "right", lambda: {"error": 0.5}

def crashing(sizes, folder):
    follower = subprocess.Popen(["sleep", "600"])
    pathlib.Path(folder, "pid").write_text(str(follower.pid))
    yield "first", dict
    yield "segfault", lambda: ctypes.string_at(0)

def hanging(sizes):
    def collective():
        code = "import time\\ndef stuck(): print(1, flush=True); time.sleep(600)\\nstuck()"
        with child("worker", [sys.executable, "-c", code], {}, converses=True) as worker:
            worker.hear()
            ctypes.PyDLL(None).sleep(600)  # holds the interpreter's lock
    yield "stuck", collective

def interrupting(sizes):
    yield "slow", lambda: (os.kill(os.getppid(), signal.SIGINT), time.sleep(600))

def passing(sizes):
    yield "fine", dict
"""


@pytest.fixture(autouse=True)
def usual_sigterm():
    handler = signal.getsignal(signal.SIGTERM)
    yield
    signal.signal(signal.SIGTERM, handler)


@pytest.mark.cluster
def test_no_failure_crash_or_hang_stops_the_next_stage(tmp_path, monkeypatch, capsys):
    (tmp_path / "planted.py").write_text(STAGES)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=":")
    StageRunner(Sizes(), tmp_path / "report.json").run(
        [
            Stage("hang", 8, "planted:hanging"),  # first, since unused time is passed on
            Stage("failure", 60, "planted:failing"),
            Stage("crash", 60, "planted:crashing", (tmp_path,)),
            Stage("absent", 60, "absent:stage"),
            Stage("last", 0, "planted:passing"),
        ]
    )
    report = json.loads((tmp_path / "report.json").read_text())
    assert not report["passed"]
    assert [
        (stage["status"], [(check["name"], check["status"]) for check in stage["checks"]])
        for stage in report["stages"]
    ] == [
        ("timed out", [("stuck", "timed out")]),
        ("failed", [("wrong", "failed"), ("right", "passed")]),
        ("failed", [("first", "passed"), ("segfault", "failed")]),
        ("failed", [("the stage's process", "failed")]),
        ("passed", [("fine", "passed")]),
    ]
    hang, failure, *_ = report["stages"]
    assert all(each in hang["log"] for each in ("in collective", "in stuck"))
    assert failure["checks"][1]["detail"] == {"error": 0.5}
    shown = capsys.readouterr().out
    assert all(each in shown for each in ("ZeroDivisionError", "Segmentation", "named 'absent'"))
    follower = int((tmp_path / "pid").read_text())
    wait_until(lambda: not psutil.pid_exists(follower) or is_gone(psutil.Process(follower)), 10)


def test_ctrl_c_leaves_a_report_that_says_where(tmp_path, monkeypatch):
    (tmp_path / "planted.py").write_text(STAGES)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=":")
    stages = [Stage("first", 60, "planted:interrupting"), Stage("last", 60, "planted:passing")]
    with pytest.raises(KeyboardInterrupt):
        StageRunner(Sizes(), tmp_path / "report.json").run(stages)
    first, last = json.loads((tmp_path / "report.json").read_text())["stages"]
    assert (first["status"], first["checks"][0]["name"]) == ("interrupted", "slow")
    assert last["status"] == "not reached"


def test_with_no_gpu_it_says_so_and_still_writes_a_report(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    with pytest.raises(SystemExit, match=r"needs a GPU that works: PyTorch .* sees no GPU"):
        main(["doctor", "--gpu"])
    (file,) = tmp_path.glob("lockstep-gpu-*.json")
    assert file.name in capsys.readouterr().out
    environment, *rest = json.loads(file.read_text())["stages"]
    assert environment["checks"][0]["detail"]["torch"]
    assert [stage["status"] for stage in rest] == ["not reached"] * 5


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--report", "x.json"], "go with --gpu"),
        (["--gpu", "--timeout-factor", "nan"], "must be above 0"),
        (["--gpu", "--report", "/absent/x.json"], "/absent/x.json: No such file"),
    ],
)
def test_a_mistake_is_named_before_anything_runs(flags, cause):
    with pytest.raises(SystemExit, match=cause):
        main(["doctor", *flags])
