"""Lockstep's engine as a benchmark's worker, with no Ray and no HTTP."""

import sys
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from queue import SimpleQueue
from typing import Any

from torch.profiler import profile

from lockstep.cli.bench.gpu.driver import Job, Progress, Times, converse, drive
from lockstep.engine.client.local import local_engine
from lockstep.engine.config import EngineConfig
from lockstep.engine.core.loop import Engine
from lockstep.engine.errors import LockstepError
from lockstep.engine.request import Output, Request, SamplingParams
from lockstep.engine.text.grammars import regex_grammar

_KERNELS_IN_PROFILE = 12


@contextmanager
def _start(settings: dict[str, Any]) -> Iterator[Callable[[Any], Any]]:
    deliveries: SimpleQueue[list[Output]] = SimpleQueue()
    with local_engine(EngineConfig(**settings), deliveries.put) as engine:
        run = partial(_run, engine, deliveries)
        yield lambda job: _profile(partial(run, job["profile"])) if "profile" in job else run(job)


def _run(engine: Engine, deliveries: SimpleQueue[list[Output]], job: Job) -> Times:
    requests = [
        Request(
            each["prompt"],
            SamplingParams(
                max_tokens=each["max_tokens"],
                temperature=each["temperature"],
                top_p=each["top_p"],
                grammar=each["regex"] and regex_grammar(each["regex"]),
                ignore_eos=not each["regex"],
            ),
        )
        for each in job
    ]
    numbers = {request.id: number for number, request in enumerate(requests)}

    def wait() -> Progress:
        outputs = deliveries.get()
        for output in outputs:
            if output.error:
                raise output.error
        return [(numbers[each.request_id], len(each.tokens), each.is_last) for each in outputs]

    return drive(job, lambda due: engine.submit([requests[number] for number in due]), wait)


def _profile(run: Callable[[], object]) -> dict[str, float]:
    """The kernels that took longest, and each one's share of the time that all took."""
    with profile() as profiler:
        run()
    spent: Counter[str] = Counter()
    for event in profiler.key_averages():
        if event.device_type.name == "CUDA":
            spent[event.key[:80]] += event.self_device_time_total
    return {name: time / spent.total() for name, time in spent.most_common(_KERNELS_IN_PROFILE)}


if __name__ == "__main__":
    try:
        converse(_start)
    except LockstepError as error:
        sys.exit(f"lockstep: {error}")
