"""Times a workload on the engine alone, with no Ray, HTTP or text: what serving is held against."""

import time
from queue import SimpleQueue

from lockstep.cli.bench.workloads import Timing, Workload
from lockstep.engine.client.process import EngineProcess
from lockstep.engine.request import Output, Request, SamplingParams


def time_engine(engine: EngineProcess, workload: Workload) -> list[Timing]:
    params = SamplingParams(max_tokens=workload.output_tokens, temperature=0, ignore_eos=True)
    requests = [Request(prompt, params) for prompt in workload.prompts()]
    first_tokens: dict[str, float] = {}
    endings: SimpleQueue[Timing | Exception] = SimpleQueue()

    def listen(output: Output) -> None:
        now = time.perf_counter()
        if output.tokens:
            first_tokens.setdefault(output.request_id, now)
        if output.is_last:
            endings.put(output.error or Timing(sent, first_tokens[output.request_id], now))

    sent = time.perf_counter()
    engine.submit(requests, listen)
    timings = []
    for _ in requests:
        if isinstance(ending := endings.get(), Exception):
            raise ending
        timings.append(ending)
    return timings
