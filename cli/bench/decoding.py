"""Times the engine's decode steps directly, with no Ray and no HTTP."""

import gc
import time
from dataclasses import dataclass
from queue import SimpleQueue
from statistics import median

import torch

from lockstep.cli.bench.workloads import Workload
from lockstep.engine.config import EngineConfig
from lockstep.engine.local import local_engine
from lockstep.engine.loop import Engine
from lockstep.engine.request import Output, Request, SamplingParams

_ROUNDS = 3

Deliveries = SimpleQueue[tuple[float, list[Output]]]


@dataclass(frozen=True)
class Decoding:
    weight_bytes: int  # that one rank reads in a step
    step_s: dict[int, float]  # by the number of sequences


def time_decoding(config: EngineConfig, workloads: list[Workload]) -> Decoding:
    gc.collect()  # an earlier engine's memory
    torch.cuda.empty_cache()
    deliveries: Deliveries = SimpleQueue()
    with local_engine(
        config, lambda outputs: deliveries.put((time.perf_counter(), outputs))
    ) as engine:
        weights = engine.executor.runner.decoder.weights
        only_looked_up = (
            0 if weights.embedding is weights.output_head else weights.embedding.data.nbytes
        )
        step_s = {
            workload.clients: median(_step_s(engine, deliveries, workload) for _ in range(_ROUNDS))
            for workload in workloads
        }
        return Decoding(weights.size_bytes - only_looked_up, step_s)


def _step_s(engine: Engine, deliveries: Deliveries, workload: Workload) -> float:
    """The mean over the steps in which every sequence got a token."""
    params = SamplingParams(max_tokens=workload.output_tokens, temperature=0, ignore_eos=True)
    engine.submit([Request(prompt, params) for prompt in workload.prompts()])
    full_steps, unfinished = [], workload.clients
    while unfinished:
        moment, outputs = deliveries.get()
        for output in outputs:
            if output.error:
                raise output.error
            unfinished -= output.is_last
        if len(outputs) == workload.clients:
            full_steps.append(moment)
    return (full_steps[-1] - full_steps[0]) / (len(full_steps) - 1)
