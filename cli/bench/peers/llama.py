"""llama.cpp, with no HTTP: llama-cpp-python's server does not batch, so a worker drives it."""

import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

from lockstep.cli.bench.peers.environment import Environment
from lockstep.cli.bench.rounds import Contender
from lockstep.cli.bench.workloads import Timing, Workload
from lockstep.cli.child import Child, child
from lockstep.engine.devices.host import cores


@contextmanager
def llama_cpp(environment: Environment, gguf: Path) -> Iterator[Contender]:
    script = Path(__file__).with_name("llama_worker.py")
    command = [*environment.python, str(script), str(gguf), str(cores())]
    with child("llama.cpp", command, {}, converses=True) as worker:
        _answer(worker)
        version = f"{environment.version}, {gguf.name}"
        yield Contender(worker.name, partial(_run, worker), version, worker)


def _run(worker: Child, workload: Workload) -> list[Timing]:
    job = {"prompts": workload.prompts(), "output_tokens": workload.output_tokens}
    with suppress(BrokenPipeError):
        print(json.dumps(job), file=worker.keeper.stdin, flush=True)
    return [Timing(*readings) for readings in _answer(worker)]


def _answer(worker: Child) -> Any:
    assert worker.keeper.stdout is not None
    if line := worker.keeper.stdout.readline():
        return json.loads(line)
    raise worker.failure()
