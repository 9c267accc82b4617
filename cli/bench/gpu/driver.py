"""The part of a benchmark's worker that is the same for every engine.

A worker is a process with one engine in it. It reads its settings and then jobs, a JSON line each,
and answers each with one. This imports nothing but the standard library, since vLLM's worker runs
in vLLM's own environment.
"""

import json
import os
import sys
import time
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from typing import Any

Job = list[dict[str, Any]]
"""Requests. Each is sent once those with no `after` have that many tokens."""

Times = list[list[float]]
"""When each request got each of its tokens, in seconds from the start."""

Progress = Iterable[tuple[int, int, bool]]
"""For some requests: the number, how many tokens it has gained, and whether it has ended."""


def drive(job: Job, submit: Callable[[list[int]], None], wait: Callable[[], Progress]) -> Times:
    """Run a job, and time its tokens.

    `submit` takes requests by their numbers, and `wait` returns what a step has brought.
    """
    times: Times = [[] for _ in job]
    streams = [times[number] for number, request in enumerate(job) if not request["after"]]
    unsent, unfinished, start = list(range(len(job))), len(job), time.perf_counter()
    while unfinished:
        if unsent:
            fewest = min(map(len, streams))
            if due := [number for number in unsent if job[number]["after"] <= fewest]:
                submit(due)
                unsent = unsent[len(due) :]
        progress = wait()
        now = time.perf_counter() - start
        for number, tokens, has_ended in progress:
            times[number] += [now] * tokens
            unfinished -= has_ended
    return times


def converse(start: Callable[[Any], AbstractContextManager[Callable[[Any], Any]]]) -> None:
    """Answer jobs with what `start` makes of the settings. An error ends the worker."""
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # whatever an engine prints goes to the log
    with start(json.loads(sys.stdin.readline())) as run:
        print("null", file=answers, flush=True)  # it has started
        for line in sys.stdin:
            print(json.dumps(run(json.loads(line))), file=answers, flush=True)
