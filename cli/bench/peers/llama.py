"""llama.cpp, with no HTTP: llama-cpp-python's server does not batch, so a worker drives it."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from lockstep.cli.bench.peers.environment import Environment
from lockstep.cli.bench.rounds import Contender
from lockstep.cli.bench.workloads import Timing, Workload
from lockstep.cli.client.child import Child, child
from lockstep.engine.devices.host import cores


@contextmanager
def llama_cpp(environment: Environment, gguf: Path) -> Iterator[Contender]:
    script = Path(__file__).with_name("llama_worker.py")
    command = [*environment.python, str(script), str(gguf), str(cores())]
    with child("llama.cpp", command, {}, converses=True) as worker:
        worker.hear()
        version = f"{environment.version}, {gguf.name}"
        yield Contender(worker.name, partial(_run, worker), version, worker)


def _run(worker: Child, workload: Workload) -> list[Timing]:
    job = {"prompts": workload.prompts(), "output_tokens": workload.output_tokens}
    return [Timing(*readings) for readings in worker.ask(job)]
