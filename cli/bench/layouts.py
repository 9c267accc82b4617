"""Time what a layout gains on two cores: two stages, a prefill replica, and a host cache."""

import argparse
import asyncio
import logging
import os
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from itertools import pairwise
from statistics import median
from typing import Any

import aiohttp
import psutil
from rich.table import Table

from lockstep.cli.bench.flags import add_rounds
from lockstep.cli.bench.server import time_server
from lockstep.cli.bench.tables import rendered
from lockstep.cli.bench.workloads import NO_SPECULATION, WORKLOADS, Measurement, Workload
from lockstep.cli.client.endpoint import Endpoint
from lockstep.cli.client.targets import private_server
from lockstep.engine.errors import LockstepError

logger = logging.getLogger(__name__)

_LONG = Workload("long prompt", clients=1, prompt_tokens=2048, output_tokens=1)
_STREAMS = Workload("streams", clients=4, prompt_tokens=32, output_tokens=1500)
_ONE_THREAD = {"threads": 1}
_WITH_HOST_CACHE = {"threads": 2, "kv_cache_tokens": 2560, "kv_offloading_size": 1}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help="a small model's hub name or folder")
    add_rounds(parser)


def run(options: argparse.Namespace) -> None:
    if len(cores := sorted(os.sched_getaffinity(0))) < 2:
        raise LockstepError("this needs two cores")

    def measure(
        work: Callable[[Endpoint], tuple[float, ...]], core_count: int, settings: dict[str, Any]
    ) -> list[float]:
        settings = NO_SPECULATION | settings | {"device": "cpu"}
        with private_server(options.model, settings) as (endpoint, server):
            _confine(psutil.Process(server.keeper.pid), cores[:core_count])
            _await_prefill_replicas(endpoint)
            rounds = [work(endpoint) for _ in range(options.rounds)]
        logger.info("%s: %s", settings, [[round(it, 3) for it in each] for each in rounds])
        return list(map(median, zip(*rounds, strict=True)))

    (alone,) = measure(_batch_rate, 1, _ONE_THREAD)
    (staged,) = measure(_batch_rate, 2, _ONE_THREAD | {"pipeline_parallel_size": 2})
    (mixed_s,) = measure(_worst_gap, 2, {"threads": 2})
    (apart_s,) = measure(_worst_gap, 2, _ONE_THREAD | {"prefill_replicas": 1})
    computed_s, restored_s = measure(_returning_prefix, 2, _WITH_HOST_CACHE)
    table = Table("", "Figure", "Beside", "Ratio", box=None)
    for title, figure, beside, unit, other in (
        ("16 streams on two stages", staged, alone, "tokens/s", "on one core"),
        (
            "The worst gap, with a prefill replica",
            1000 * apart_s,
            1000 * mixed_s,
            "ms",
            "with none",
        ),
        ("A prefix from host memory", 1000 * restored_s, 1000 * computed_s, "ms", "computed"),
    ):
        table.add_row(
            title, f"{figure:.0f} {unit}", f"{beside:.0f} {other}", f"{figure / beside:.2f}"
        )
    print(rendered(table))


def _confine(server: psutil.Process, cores: list[int]) -> None:
    """Every thread of every process, Ray's too."""
    for process in server.children(recursive=True):
        with suppress(psutil.Error, OSError):
            for thread in process.threads():
                os.sched_setaffinity(thread.id, cores)


def _await_prefill_replicas(endpoint: Endpoint) -> None:
    def is_whole(cluster: dict[str, Any]) -> bool:
        ready = sum(group["state"] == "ready" for group in cluster["replicas"])
        return bool(ready > cluster["models"][0]["prefill_replicas"])

    while not endpoint.get("/cluster", is_whole):
        time.sleep(0.5)


def _batch_rate(endpoint: Endpoint) -> tuple[float]:
    batch = WORKLOADS["batch"]
    time_server(endpoint, replace(batch, prompt_tokens=8, output_tokens=16))
    return (Measurement.of(batch, time_server(endpoint, batch)).tokens_per_s,)


def _worst_gap(endpoint: Endpoint) -> tuple[float]:
    """In any of a few streams, from when a long prompt arrives until it has been answered."""
    arrivals: list[list[float]] = [[] for _ in range(_STREAMS.clients)]

    async def stream(session: aiohttp.ClientSession, prompt: list[int], times: list[float]) -> None:
        body = {"prompt": prompt, "max_tokens": _STREAMS.output_tokens, "ignore_eos": True}
        async for _ in endpoint.stream(session, "/v1/completions", body):
            times.append(time.perf_counter())

    async def disturbed() -> float:
        async with endpoint.session() as session, asyncio.TaskGroup() as tasks:
            pairs = zip(_STREAMS.prompts(), arrivals, strict=True)
            streams = [tasks.create_task(stream(session, *pair)) for pair in pairs]
            while min(map(len, arrivals)) < 8:
                await asyncio.sleep(0.05)
            began = time.perf_counter()
            await asyncio.to_thread(_answer_time, endpoint, *_LONG.prompts())
            await asyncio.sleep(0.5)
            for each in streams:
                each.cancel()
        return began

    began = asyncio.run(disturbed())
    return (max(b - a for times in arrivals for a, b in pairwise(times) if b > began),)


def _returning_prefix(endpoint: Endpoint) -> tuple[float, float]:
    """A long prompt's time at first, and again once another has taken the whole cache."""
    (prompt,), (other,) = _LONG.prompts(), replace(_LONG, prompt_tokens=2550).prompts()
    computed_s = _answer_time(endpoint, prompt)
    _answer_time(endpoint, other)
    return computed_s, _answer_time(endpoint, prompt)


def _answer_time(endpoint: Endpoint, prompt: list[int]) -> float:
    began = time.perf_counter()
    endpoint.post("/v1/completions", {"prompt": prompt, "max_tokens": 1})
    return time.perf_counter() - began
