"""Check this machine and installation, and say how to fix what is wrong."""

import argparse
import signal
import time
from pathlib import Path

from lockstep.engine.errors import LockstepError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--gpu",
        action="store_true",
        help="instead, test the GPUs' kernels, speed and NCCL, in ten minutes or, with many, more",
    )
    add(
        "--report",
        type=Path,
        metavar="FILE",
        help="where --gpu writes its JSON (default: lockstep-gpu-DATE-TIME.json)",
    )
    add(
        "--timeout-factor",
        type=float,
        metavar="X",
        help="give each stage of --gpu this many times as long, on a slow machine (default: 1)",
    )


def run(options: argparse.Namespace) -> None:
    if options.gpu:
        _check_gpus(options.report, 1 if options.timeout_factor is None else options.timeout_factor)
    elif options.report is None and options.timeout_factor is None:
        _check_installation()
    else:
        raise LockstepError("--report and --timeout-factor go with --gpu")


def _check_gpus(report: Path | None, timeout_factor: float) -> None:
    from lockstep.cli.doctor.gpu.sizes import Sizes
    from lockstep.cli.doctor.gpu.stages import StageRunner

    if not 0 < timeout_factor <= 100:
        raise LockstepError("--timeout-factor must be above 0, and at most 100")
    report = (report or Path(time.strftime("lockstep-gpu-%Y%m%d-%H%M%S.json"))).expanduser()
    runner = StageRunner(Sizes(), report, timeout_factor)
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # to finish the report, as on Ctrl-C
    try:
        runner.run_all()
    except KeyboardInterrupt:
        print(f"\nThe report so far is in {report}", flush=True)
        raise
    print()
    for each in runner.outcomes:
        print(f"{each.status:13}{each.name:13}{each.seconds:5.0f} s")
    print(f"\nThe report is in {report}", flush=True)

    for check in runner.outcomes[0].checks:
        if (check["name"], check["status"]) == ("GPUs", "failed"):
            raise LockstepError(f"--gpu needs a GPU that works: {check['detail']}")
    if failed := [each.name for each in runner.outcomes if each.status != "passed"]:
        is_late = any(each.status == "timed out" for each in runner.outcomes)
        advice = "; if the machine is only slow, raise --timeout-factor" if is_late else ""
        raise LockstepError(f"these stages did not pass: {', '.join(failed)}{advice}")


def _check_installation() -> None:
    from lockstep.cli.doctor.checks import CHECKS, Finding

    failed = []
    for name, check in CHECKS.items():
        try:
            finding = check()
        except Exception as error:  # a broken library is the very thing to report
            cause = " ".join(f"{type(error).__name__}: {error}".split())
            finding = Finding("failed", cause, "install Lockstep again, in a new environment")
        print(f"{finding.verdict:8}{name:15}{finding.fact}", flush=True)
        if finding.fix:
            print(f"{'':23}To fix it, {finding.fix}")
        if finding.verdict == "failed":
            failed.append(name)
    if failed:
        raise LockstepError(f"these checks failed: {', '.join(failed)}")
