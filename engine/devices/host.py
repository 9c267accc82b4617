"""The cores and memory that this process may really use, inside a container or not."""

import math
import os
from pathlib import Path
from typing import NamedTuple

import psutil

_CGROUP = Path("/sys/fs/cgroup")


class Memory(NamedTuple):
    total_bytes: int
    free_bytes: int


def cores() -> int:
    """Physical cores: two threads on one core share its multipliers."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else math.inf
    quota, period = _cgroup_words("cpu.max") or ["max", ""]
    rationed = math.inf if quota == "max" else math.ceil(int(quota) / int(period))
    return int(min(psutil.cpu_count(logical=False) or os.cpu_count() or 1, allowed, rationed))


def memory() -> Memory:
    host = psutil.virtual_memory()
    (limit,) = _cgroup_words("memory.max") or ["max"]
    if limit == "max":
        return Memory(host.total, host.available)
    statistics = _cgroup_words("memory.stat")
    unreclaimable = sum(int(statistics[statistics.index(kind) + 1]) for kind in ("anon", "shmem"))
    return Memory(min(host.total, int(limit)), min(host.available, int(limit) - unreclaimable))


def _cgroup_words(name: str) -> list[str]:
    path = _CGROUP / name
    return path.read_text().split() if path.exists() else []
