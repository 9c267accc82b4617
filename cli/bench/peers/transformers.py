"""Times a workload on transformers' `generate`, in this process and in one batch."""

import time
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM
from transformers.generation.streamers import BaseStreamer
from transformers.utils.logging import disable_progress_bar

from lockstep.cli.bench.workloads import Timing, Workload


class Clock(BaseStreamer):
    """Notes when `generate` puts the prompt, and then each step's tokens."""

    def __init__(self) -> None:
        self.readings: list[float] = []

    def put(self, value: object) -> None:
        self.readings.append(time.perf_counter())

    def end(self) -> None:
        pass


class Transformers:
    def __init__(self, folder: Path, dtype: str) -> None:
        disable_progress_bar()
        self._model = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)

    def run(self, workload: Workload) -> list[Timing]:
        prompts, clock = torch.tensor(workload.prompts()), Clock()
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
