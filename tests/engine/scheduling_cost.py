"""Prints what the scheduler alone spends on a request and on a step, by the length of its queue.

python tests/engine/scheduling_cost.py
"""

import random
import time

from lockstep.engine.config import EngineConfig
from lockstep.engine.kv_cache.layout import CacheLayout
from lockstep.engine.kv_cache.manager import KVCacheManager
from lockstep.engine.limits import ModelLimits
from lockstep.engine.request import Request, SamplingParams, Token
from lockstep.engine.scheduling.scheduler import Scheduler

SLOTS = 16


def cost(waiting):
    """Each request that ends is replaced, so the queue keeps its length."""
    config = EngineConfig(model="none", max_num_seqs=SLOTS)
    scheduler = Scheduler(
        config, ModelLimits(1000, 4096, frozenset()), KVCacheManager(CacheLayout(), 4096)
    )
    params, rng, steps = SamplingParams(max_tokens=128), random.Random(0), 5000
    arrivals = [Request(rng.choices(range(1000), k=128), params) for _ in range(waiting + steps)]

    began = time.perf_counter()
    for _ in range(SLOTS + waiting):
        scheduler.add(arrivals.pop())
    queued = time.perf_counter()
    for _ in range(steps):
        for chunk in scheduler.plan():
            output = chunk.blank_output()
            output.tokens += [Token(5)] * chunk.samples
            scheduler.settle(chunk, output)
            if output.is_last:
                scheduler.add(arrivals.pop())
    return (queued - began) / (SLOTS + waiting), (time.perf_counter() - queued) / steps


if __name__ == "__main__":
    for waiting in (100, 1000, 10_000):
        request_s, step_s = cost(waiting)
        print(
            f"{waiting} waiting: {1e6 * request_s:.0f} µs a request, {1e6 * step_s:.0f} µs a step"
        )
