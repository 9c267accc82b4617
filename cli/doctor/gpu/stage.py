"""The process that runs one stage. It appends a JSON line as each check starts, and as it ends."""

import json
import os
import pickle
import pkgutil
import resource
import signal
import sys
import threading
import time
import traceback
from pathlib import Path
from typing import Any

from lockstep.cli.doctor.gpu.sizes import Sizes
from lockstep.engine.errors import LockstepError
from lockstep.engine.logs import log_to_stderr

_LONGEST_ERROR = 2000


def _run(function: str, arguments: tuple[Any, ...], sizes: Sizes, results: Path) -> None:
    with results.open("a", buffering=1) as file:
        for name, check in pkgutil.resolve_name(function)(sizes, *arguments):
            print(json.dumps({"name": name, "status": "running"}), file=file)
            start = time.monotonic()
            try:
                result = {"status": "passed", "detail": check()}
            except Exception as error:
                traceback.print_exc()
                is_worded = isinstance(error, AssertionError | LockstepError)
                cause = str(error) if is_worded else f"{type(error).__name__}: {error}"
                result = {"status": "failed", "detail": cause[:_LONGEST_ERROR]}
            seconds = round(time.monotonic() - start, 1)
            print(json.dumps({"name": name, "seconds": seconds} | result), file=file)


def _end_with_the_doctor() -> None:
    while os.read(0, 1):
        pass
    os.killpg(0, signal.SIGKILL)


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # a stage that hangs is aborted
    log_to_stderr()
    threading.Thread(target=_end_with_the_doctor, daemon=True).start()
    _run(*pickle.loads(Path(sys.argv[1]).read_bytes()))
