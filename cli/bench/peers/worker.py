"""A peer that has no server which batches, so a script drives it, with no HTTP."""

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
def worker(name: str, environment: Environment, script: str, weights: Path) -> Iterator[Contender]:
    command = [
        *environment.python,
        str(Path(__file__).with_name(script)),
        str(weights),
        str(cores()),
    ]
    with child(name, command, {}, converses=True) as process:
        process.hear()
        version = f"{environment.version}, {weights.name}"
        yield Contender(name, partial(_run, process), version, process)


def _run(process: Child, workload: Workload) -> list[Timing]:
    job = {"prompts": workload.prompts(), "output_tokens": workload.output_tokens}
    return [Timing(*readings) for readings in process.ask(job)]
