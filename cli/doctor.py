"""Check this machine and installation, and say how to fix what is wrong."""

import argparse

from lockstep.engine.errors import LockstepError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    pass


def run(options: argparse.Namespace) -> None:
    from lockstep.cli.checks import CHECKS, Finding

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
