"""A script for openvino-genai's interpreter: a line of JSON in, a line of clock readings out."""

import json
import os
import sys
import time
from itertools import count
from typing import Any

# Importing OpenVINO sends a usage report, if it can import this.
sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]

import numpy as np  # noqa: E402
import openvino  # noqa: E402
import openvino_genai as genai  # noqa: E402

_STEP_TOKENS = 512
_request_ids = count()


def generate(
    pipeline: Any, prompts: list[list[int]], output_tokens: int
) -> list[tuple[float, float, float]]:
    """Decode greedily, by continuous batching."""
    settings = genai.GenerationConfig(max_new_tokens=output_tokens, ignore_eos=True)
    sent = time.perf_counter()
    handles = [
        pipeline.add_request(next(_request_ids), openvino.Tensor(np.array([prompt])), settings)
        for prompt in prompts
    ]
    arrivals: list[list[float]] = [[] for _ in prompts]
    while pipeline.has_non_finished_requests():
        pipeline.step()
        for handle, times in zip(handles, arrivals, strict=True):
            while handle.can_read():
                times += [
                    time.perf_counter() for it in handle.read().values() for _ in it.generated_ids
                ]
    if any(len(times) != output_tokens for times in arrivals):
        sys.exit("lockstep: OpenVINO did not write every token")
    return [(sent, times[0], times[-1]) for times in arrivals]


def main(folder: str, threads: str) -> None:
    scheduling = genai.SchedulerConfig()
    scheduling.max_num_batched_tokens, scheduling.enable_prefix_caching = _STEP_TOKENS, False
    properties = {"INFERENCE_NUM_THREADS": int(threads)}
    properties |= json.loads(os.environ.get("OPENVINO_PROPERTIES", "{}"))
    pipeline = genai.ContinuousBatchingPipeline(folder, scheduling, "CPU", properties)
    print("[]", flush=True)
    for line in sys.stdin:
        print(json.dumps(generate(pipeline, **json.loads(line))), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
