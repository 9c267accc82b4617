"""Contenders take turns, so that a change in the machine's mood falls on all alike."""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

from lockstep.cli.bench.workloads import Measurement, Timing, Workload
from lockstep.cli.client.child import Child

logger = logging.getLogger(__name__)

LOCKSTEP, ENGINE = "lockstep", "engine alone"
_SETTLE_S = 0.3  # every timer of a server falls due as it wakes

Results = dict[str, dict[str, Measurement]]  # by workload, then by contender


@dataclass(frozen=True)
class Contender:
    name: str
    run: Callable[[Workload], list[Timing]]
    version: str | None = None
    child: Child | None = None  # suspended outside its turns, since idle servers poll and spin
    startup_s: float | None = None


@contextmanager
def taking_turn(child: Child | None) -> Iterator[None]:
    if child:
        child.resume()
        time.sleep(_SETTLE_S)
    yield
    if child:
        child.suspend()


def measure(workload: Workload, contenders: list[Contender], rounds: int) -> dict[str, Measurement]:
    warm_up = replace(
        workload,
        prompt_tokens=min(workload.prompt_tokens, 8),
        output_tokens=min(workload.output_tokens, 4),
        turns=min(workload.turns, 2),
    )
    measured: dict[str, list[Measurement]] = {contender.name: [] for contender in contenders}
    for number in range(1, rounds + 1):
        for contender in contenders:
            with taking_turn(contender.child):
                contender.run(warm_up)
                result = Measurement.of(workload, contender.run(workload))
            measured[contender.name].append(result)
            place = f"{workload.name}, round {number} of {rounds}, {contender.name}"
            logger.info("%s: %.1f tokens/s", place, result.tokens_per_s)
    return {name: Measurement.median_of(each) for name, each in measured.items()}
