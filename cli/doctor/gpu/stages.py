"""Runs the stages in turn, and keeps the report on disk up to date.

Each stage is a process group of its own, killed at its deadline, so no crash or hang stops the
next. Time that a stage does not use goes to those after it.
"""

import json
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple

import psutil

from lockstep.cli.doctor.gpu.sizes import Sizes
from lockstep.engine.errors import LockstepError

_POLL_S = 0.1
_DYING_S = 5  # a process that is stuck in the driver may never die
_LOG_CHARACTERS = 8000

Status = Literal["not reached", "running", "passed", "failed", "timed out", "interrupted"]


class Stage(NamedTuple):
    name: str
    seconds: float
    function: str  # which takes `Sizes` and gives `Checks`. Only the stage's process imports it
    arguments: tuple[Any, ...] = ()


ENVIRONMENT = Stage("environment", 45, f"{__package__}.environment:run")


def later_stages(gpus: int) -> list[Stage]:
    """The stages after the first. Ranks come last, since they are the likeliest to hang."""
    return [
        Stage("kernels", 110, f"{__package__}.kernels:run"),
        Stage("soak", 35, f"{__package__}.soak:run"),
        Stage("real shapes", 90, f"{__package__}.engines:real_shapes"),
        Stage("benchmark", 190, f"{__package__}.benchmark:run"),
        *(
            Stage(
                f"{size} ranks", 110 if size == 2 else 60, f"{__package__}.engines:ranks", (size,)
            )
            for size in range(2, max(2, gpus) + 1)
        ),
    ]


@dataclass
class Outcome:
    name: str
    status: Status = "not reached"
    seconds: float = 0
    checks: list[dict[str, Any]] = field(default_factory=list)
    log: str = ""  # the end of each of its processes', unless the stage passed


class StageRunner:
    """One run of the stages. `timeout_factor` multiplies the time that each is given."""

    def __init__(self, sizes: Sizes, report: Path, timeout_factor: float = 1) -> None:
        self.outcomes: list[Outcome] = []
        self._sizes, self._report, self._timeout_factor = sizes, report, timeout_factor
        self._spare_s = 0.0

    def run_all(self) -> None:
        self.run([ENVIRONMENT])
        gpus = next((each for each in self.outcomes[0].checks if each["name"] == "GPUs"), None)
        if gpus and gpus["status"] == "passed":
            self.run(later_stages(len(gpus["detail"])))
        else:
            self.outcomes += [Outcome(stage.name) for stage in later_stages(1)]
            self._save()

    def run(self, stages: list[Stage]) -> None:
        outcomes = [Outcome(stage.name) for stage in stages]
        self.outcomes += outcomes
        for stage, outcome in zip(stages, outcomes, strict=True):
            print(stage.name, flush=True)
            with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
                self._run_stage(stage, outcome, Path(folder))
            self._save()
            if outcome.status == "interrupted":
                raise KeyboardInterrupt

    def _run_stage(self, stage: Stage, outcome: Outcome, folder: Path) -> None:
        start, allowed_s = time.monotonic(), self._timeout_factor * stage.seconds + self._spare_s
        outcome.status = "running"
        self._save()
        (results := folder / "results").touch()
        job = (stage.function, stage.arguments, self._sizes, results)
        (folder / "job").write_bytes(pickle.dumps(job))
        cut_short: Status | None = None
        with _process(folder) as process:
            try:
                while process.poll() is None and time.monotonic() < start + allowed_s:
                    time.sleep(_POLL_S)
                    self._read(results, outcome)
                cut_short = "timed out" if process.poll() is None else None
            except KeyboardInterrupt:
                cut_short = "interrupted"
            if cut_short:
                _abort(process)
        self._read(results, outcome)
        outcome.seconds = round(time.monotonic() - start, 1)
        self._spare_s = max(0, allowed_s - outcome.seconds)

        logs = [
            path.read_text(errors="replace")[-_LOG_CHARACTERS:]
            for path in (folder / "log", *folder.glob("*.log"))
        ]
        if cut_short or process.returncode:
            is_in_check = outcome.checks and outcome.checks[-1]["status"] == "running"
            name = outcome.checks.pop()["name"] if is_in_check else "the stage's process"
            stopped = f"stopped after {outcome.seconds:.0f} s"
            cause = stopped if cut_short else _ending(process.returncode, logs[0])
            outcome.checks.append({"name": name, "status": cut_short or "failed", "detail": cause})
            _show(outcome.checks[-1])
        is_well = all(each["status"] == "passed" for each in outcome.checks)
        outcome.status = cut_short or ("passed" if is_well else "failed")
        outcome.log = "" if is_well else "\n".join(logs)

    def _read(self, results: Path, outcome: Outcome) -> None:
        entries = [json.loads(line) for line in results.read_text().split("\n")[:-1]]
        ended = [each for each in entries if each["status"] != "running"]
        checks = ended + [each for each in entries[-1:] if each["status"] == "running"]
        if checks != outcome.checks:
            shown = sum(each["status"] != "running" for each in outcome.checks)
            for check in ended[shown:]:
                _show(check)
            outcome.checks = checks
            self._save()

    def _save(self) -> None:
        has_passed = all(each.status == "passed" for each in self.outcomes)
        report = {"version": 1, "passed": has_passed, "stages": list(map(asdict, self.outcomes))}
        try:
            self._report.write_text(json.dumps(report, indent=2) + "\n")
        except OSError as error:
            raise LockstepError(f"{self._report}: {error.strerror}") from error


@contextmanager
def _process(folder: Path) -> Iterator["subprocess.Popen[bytes]"]:
    with (folder / "log").open("wb") as log:
        process = subprocess.Popen(
            [sys.executable, "-P", "-u", "-m", f"{__package__}.stage", folder / "job"],
            # A killed stage leaves no files but here, where its workers' logs are then found.
            env=os.environ | {"TMPDIR": str(folder), "PYTHONFAULTHANDLER": "1"},
            stdin=subprocess.PIPE,  # it ends when this closes
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
    try:
        yield process
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        with suppress(subprocess.TimeoutExpired):
            process.communicate(timeout=_DYING_S)


def _abort(process: "subprocess.Popen[bytes]") -> None:
    """Each Python among it and its descendants logs where it was, and ends."""
    with suppress(psutil.NoSuchProcess):
        stage = psutil.Process(process.pid)
        for each in (stage, *stage.children(recursive=True)):
            with suppress(psutil.NoSuchProcess):
                each.send_signal(signal.SIGABRT)
    time.sleep(3 * _POLL_S)


def _ending(status: int, log: str) -> str:
    if status < 0:
        return f"it was ended by signal {-status}, {signal.strsignal(-status)}"
    return log.strip().rpartition("\n")[2] or f"it ended with status {status}"


def _show(check: dict[str, Any]) -> None:
    cause = "" if check["status"] == "passed" else ": " + check["detail"].partition("\n")[0]
    print(f"  {check['status']:11}{check['name']}{cause}", flush=True)
