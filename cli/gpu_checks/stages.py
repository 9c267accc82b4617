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

from lockstep.cli.gpu_checks.sizes import Sizes

_POLL_S = 0.1
_DYING_S = 5  # a process that is stuck in the driver may never die
_LOG_CHARACTERS = 8000

Status = Literal["passed", "failed", "timed out", "not reached"]


class Stage(NamedTuple):
    name: str
    seconds: float
    function: str  # which takes `Sizes` and gives `Checks`. Only the stage's process imports it
    arguments: tuple[Any, ...] = ()


ENVIRONMENT = Stage("environment", 45, f"{__package__}.environment:run")


def later_stages(gpus: int) -> list[Stage]:
    """Ranks come last, since they are the likeliest to hang."""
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
    log: str = ""  # its end, unless the stage passed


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
            outcome.status = "failed"  # as the report should say if the machine goes down
            self._save()
            with tempfile.TemporaryDirectory(
                prefix="lockstep-", ignore_cleanup_errors=True
            ) as folder:
                self._run_stage(stage, outcome, Path(folder))
            self._save()

    def _run_stage(self, stage: Stage, outcome: Outcome, folder: Path) -> None:
        start, allowed_s = time.monotonic(), self._timeout_factor * stage.seconds + self._spare_s
        (results := folder / "results").touch()
        (folder / "job").write_bytes(
            pickle.dumps((stage.function, stage.arguments, self._sizes, results))
        )
        with _process(folder) as process:
            while process.poll() is None and time.monotonic() < start + allowed_s:
                time.sleep(_POLL_S)
                self._read(results, outcome)
            if has_hung := process.poll() is None:
                process.send_signal(signal.SIGUSR1)
                time.sleep(3 * _POLL_S)
        self._read(results, outcome)
        outcome.seconds = round(time.monotonic() - start, 1)
        self._spare_s = max(0, allowed_s - outcome.seconds)

        log = (folder / "log").read_text(errors="replace")[-_LOG_CHARACTERS:]
        if has_hung or process.returncode:
            is_in_check = outcome.checks and outcome.checks[-1]["status"] == "running"
            name = outcome.checks.pop()["name"] if is_in_check else "the stage's process"
            cause = (
                f"killed after {allowed_s:.0f} s" if has_hung else _ending(process.returncode, log)
            )
            status = "timed out" if has_hung else "failed"
            outcome.checks.append({"name": name, "status": status, "detail": cause})
            _show(outcome.checks[-1])
        is_well = all(each["status"] == "passed" for each in outcome.checks)
        outcome.status = "timed out" if has_hung else "passed" if is_well else "failed"
        outcome.log = "" if is_well else log

    def _read(self, results: Path, outcome: Outcome) -> None:
        entries = [json.loads(line) for line in results.read_text().split("\n")[:-1]]
        checks = entries[1::2] + entries[-1:] * (len(entries) % 2)  # ended, and then running
        if checks != outcome.checks:
            shown = sum(each["status"] != "running" for each in outcome.checks)
            for check in entries[1::2][shown:]:
                _show(check)
            outcome.checks = checks
            self._save()

    def _save(self) -> None:
        has_passed = all(each.status == "passed" for each in self.outcomes)
        report = {"version": 1, "passed": has_passed, "stages": list(map(asdict, self.outcomes))}
        self._report.write_text(json.dumps(report, indent=2) + "\n")


@contextmanager
def _process(folder: Path) -> Iterator["subprocess.Popen[bytes]"]:
    with (folder / "log").open("wb") as log:
        process = subprocess.Popen(
            [sys.executable, "-P", "-u", "-m", f"{__package__}.stage", folder / "job"],
            env=os.environ | {"TMPDIR": str(folder)},  # so that a killed stage leaves no files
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


def _ending(status: int, log: str) -> str:
    if status < 0:
        return f"it was ended by signal {-status}, {signal.strsignal(-status)}"
    return log.strip().rpartition("\n")[2] or f"it ended with status {status}"


def _show(check: dict[str, Any]) -> None:
    cause = "" if check["status"] == "passed" else ": " + check["detail"].partition("\n")[0]
    print(f"  {check['status']:11}{check['name']}{cause}", flush=True)
