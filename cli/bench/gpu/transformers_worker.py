"""transformers' `generate` as a benchmark's worker: one even batch, with a static cache.

On a GPU, a static cache makes it decode under `torch.compile` and CUDA graphs. Its matmuls are
cuBLAS's, and its attention is PyTorch's.
"""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import lru_cache, partial
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, StaticCache

from lockstep.cli.bench.gpu.driver import Job, Times, converse
from lockstep.cli.bench.peers.transformers import Clock


@contextmanager
def _start(settings: dict[str, Any]) -> Iterator[Callable[[Job], Times]]:
    with torch.device(settings["device"]):
        config = AutoConfig.from_pretrained(settings["model"])
        model = AutoModelForCausalLM.from_config(config, dtype=settings["dtype"]).eval()

    @lru_cache(1)  # `generate`'s own would stay as long as the longest job so far
    def cache_for(batch: int, tokens: int) -> StaticCache:
        return StaticCache(config, max_cache_len=tokens)

    yield partial(_run, model, cache_for)


def _run(model: Any, cache_for: Callable[[int, int], StaticCache], job: Job) -> Times:
    first, clock = job[0], Clock()
    prompts = torch.tensor([request["prompt"] for request in job], device=model.device)
    sampling = {"do_sample": True, "top_k": 0, "top_p": first["top_p"]}
    cache = cache_for(len(job), prompts.shape[1] + first["max_tokens"])
    cache.reset()
    start = time.perf_counter()
    model.generate(
        prompts,
        attention_mask=torch.ones_like(prompts),
        max_new_tokens=first["max_tokens"],
        past_key_values=cache,
        eos_token_id=None,
        streamer=clock,
        **(sampling if first["temperature"] else {"do_sample": False}),
    )
    return [[reading - start for reading in clock.readings[1:]]] * len(job)


if __name__ == "__main__":
    converse(_start)
