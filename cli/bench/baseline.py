"""Times a workload on transformers' `generate`, in this process and in one batch."""

import time

import torch
from transformers import AutoModelForCausalLM
from transformers.generation.streamers import BaseStreamer
from transformers.utils.logging import disable_progress_bar

from lockstep.cli.bench.workloads import Timing, Workload
from lockstep.engine.checkpoint.locate import locate


class _Clock(BaseStreamer):
    """`generate` puts the prompt first, and then each step's tokens."""

    def __init__(self) -> None:
        self.readings: list[float] = []

    def put(self, value: object) -> None:
        self.readings.append(time.perf_counter())

    def end(self) -> None:
        pass


class TransformersBaseline:
    name = "transformers"

    def __init__(self, model: str) -> None:
        disable_progress_bar()
        self._model = AutoModelForCausalLM.from_pretrained(locate(model), dtype=torch.float32)

    def run(self, workload: Workload) -> list[Timing]:
        prompts, clock = torch.tensor(workload.prompts()), _Clock()
        sent = time.perf_counter()
        self._model.generate(
            prompts,
            attention_mask=torch.ones_like(prompts),
            max_new_tokens=workload.output_tokens,
            do_sample=False,
            eos_token_id=None,
            streamer=clock,
        )
        return [Timing(sent, clock.readings[1], clock.readings[-1])] * workload.clients
