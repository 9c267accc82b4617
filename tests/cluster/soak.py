"""Overloads a server with streams that finish, hang up or never read, and prints its memory.

It fails if a call fails, or if memory grows in the second half of the run.

PYTHONPATH=tests python tests/cluster/soak.py MINUTES
"""

import random
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import psutil

from support.models import write_tiny_llama
from support.servers import hanging_request, serving, wait_until
from support.traffic import mixed_bodies

CLIENTS = 24
FLAGS = ["--replicas", 2, "--max-num-seqs", 4, "--max-queued-requests", 4]
PROCESSES = ["lockstep:gateway", ":groups", "RankActor", "ServeController", "gcs_"]
GOOD_ENDS = {"finished", "hung up", "never read", "status 429"}
MOST_GROWTH_MIB = 8  # of any one kind of process


def call(server, rng):
    body = rng.choice(mixed_bodies(8, rng.random())) | {"stream": True, "max_tokens": 60}
    manner = rng.choice(["finished", "finished", "hung up", "never read"])
    if manner == "never read":
        with hanging_request(server, **body):
            time.sleep(rng.random())
        return manner
    with server.http.stream("POST", "/v1/completions", json=body) as response:
        if response.status_code != 200:
            time.sleep(rng.random())
            return f"status {response.status_code}"
        for line in response.iter_lines():
            if '"error"' in line:
                return "failed"
            if manner == "hung up" or line == "data: [DONE]":
                return manner
    return "cut short"


def resident_mib(server):
    totals = Counter()
    for process in psutil.Process(server.process.pid).children(recursive=True):
        with suppress(psutil.Error):
            title = process.cmdline()[0]
            for name in filter(title.__contains__, PROCESSES):
                totals[name] += process.memory_info().rss // 2**20
    return [totals[name] for name in PROCESSES]


def faults_in(outcomes, memory):
    """`memory` has a row for each minute. Caches fill in the first half."""
    growth = (
        end - middle for middle, end in zip(memory[len(memory) // 2], memory[-1], strict=True)
    )
    return [
        *(f"{outcomes[end]} calls: {end}" for end in outcomes.keys() - GOOD_ENDS),
        *["no call finished"] * (not outcomes["finished"]),
        *(
            f"{name} grew by {mib} MiB"
            for name, mib in zip(PROCESSES, growth, strict=True)
            if mib > MOST_GROWTH_MIB
        ),
    ]


def soak(server, minutes):
    outcomes, memory, start = Counter(), [], time.monotonic()

    def client(seed):
        rng = random.Random(seed)
        while time.monotonic() < start + 60 * minutes:
            outcomes.update([call(server, rng)])

    print("minute", "calls", *PROCESSES, sep="\t")
    with ThreadPoolExecutor(CLIENTS) as pool:
        clients = pool.map(client, range(CLIENTS))
        for minute in range(minutes + 1):
            time.sleep(max(0, start + 60 * minute - time.monotonic()))
            memory.append(resident_mib(server))
            print(minute, outcomes.total(), *memory[-1], sep="\t", flush=True)
        list(clients)
    wait_until(server.is_idle)
    print(dict(outcomes))
    return faults_in(outcomes, memory)


if __name__ == "__main__":
    with (
        tempfile.TemporaryDirectory() as folder,
        serving(write_tiny_llama(Path(folder)), "--kv-cache-tokens", 4096, *FLAGS) as running,
    ):
        faults = soak(running, int(sys.argv[1]))
    sys.exit("; ".join(faults) or 0)
