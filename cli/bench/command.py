"""Measure first-token time, inter-token time and throughput of OpenAI-compatible servers."""

import argparse
import json
import logging
import os
from dataclasses import asdict, replace
from typing import Protocol

from lockstep.cli.bench.workloads import WORKLOADS, Measurement, Timing, Workload
from lockstep.engine.errors import LockstepError

logger = logging.getLogger(__name__)


class Contender(Protocol):
    name: str

    def run(self, workload: Workload) -> list[Timing]: ...


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("urls", nargs="*", metavar="URL", help="servers to time (default: http://127.0.0.1:8000)")
    add("--model", help="the model to ask for (default: each server's first)")
    add("--workload", action="append", choices=WORKLOADS, help="may be repeated (default: all)")
    add("--rounds", type=int, default=3, metavar="N", help="medians are of this many (default: 3)")
    add("--transformers", metavar="MODEL", help="also time transformers' generate on this model")
    add("--api-key", default=os.environ.get("OPENAI_API_KEY"), help="(default: $OPENAI_API_KEY)")
    add("--json", action="store_true", help="print JSON in place of a table")


def run(options: argparse.Namespace) -> None:
    from lockstep.cli.bench.server import Server
    from lockstep.cli.bench.table import print_table

    if options.rounds < 1:
        raise LockstepError("--rounds must be at least 1")
    urls = options.urls or ["http://127.0.0.1:8000"]
    contenders: list[Contender] = [Server(url, options.model, options.api_key) for url in urls]
    if options.transformers:
        from lockstep.cli.bench.baseline import TransformersBaseline

        contenders.append(TransformersBaseline(options.transformers))
    results = {
        name: measure(WORKLOADS[name], contenders, options.rounds)
        for name in options.workload or WORKLOADS
    }
    if options.json:
        print(json.dumps(results, default=asdict, indent=2))
    else:
        print_table(results)


def measure(workload: Workload, contenders: list[Contender], rounds: int) -> dict[str, Measurement]:
    """Contenders take turns, so that a change in the machine's mood falls on all alike."""
    for contender in contenders:
        contender.run(replace(workload, output_tokens=min(workload.output_tokens, 4)))  # warm up
    measured: dict[str, list[Measurement]] = {contender.name: [] for contender in contenders}
    for number in range(rounds):
        logger.info("%s: round %d of %d", workload.name, number + 1, rounds)
        for contender in contenders:
            measured[contender.name].append(Measurement.of(workload, contender.run(workload)))
    return {name: Measurement.median_of(each) for name, each in measured.items()}
