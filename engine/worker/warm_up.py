"""Runs steps of every size before the first request, to compile kernels and to measure memory."""

import math
from array import array
from collections import deque
from dataclasses import replace

import numpy as np
import torch

from lockstep.engine.checkpoint.peft import Adapter
from lockstep.engine.checkpoint.peft_config import PeftConfig
from lockstep.engine.config import EngineConfig
from lockstep.engine.distributed.channel import Channel
from lockstep.engine.model.vision_tower import VisionTower
from lockstep.engine.multimodal.layout import TileRun
from lockstep.engine.request import Request, SamplingParams
from lockstep.engine.sampling.sampler import Sampler
from lockstep.engine.scheduling.step import Chunk, Span, Step
from lockstep.engine.worker.model_runner import ModelRunner
from lockstep.engine.worker.pooling_executor import executor_for

_EVERY_FEATURE = SamplingParams(
    top_k=2,
    top_p=0.9,
    repetition_penalty=1.1,
    logit_bias={0: 1},
    bad_token_ids=[1],
    logprobs=1,
    prompt_logprobs=1,
)
_BLANK = "blank"
_PLAIN = SamplingParams(repetition_penalty=1.1)


def warm_up(runner: ModelRunner, sampler: Sampler, config: EngineConfig, context: int) -> None:
    """Run steps of every size. Each rank does so on its own, in the spare block."""
    executor = executor_for(runner)(runner, sampler, Channel(), isolates_failures=False)
    steps, spec = _steps(config, context), runner.decoder.spec
    if spec.vision:
        steps.append([_as_image(steps[-1][0], len(spec.vision.projectors), spec.hidden_size)])
    if runner.decoder.slots:  # an adapter that changes nothing still meets every kernel
        runner.adapters.known[_BLANK] = Adapter(PeftConfig(r=1, lora_alpha=1))
        steps += [list(map(_with_adapter, chunks)) for chunks in steps]
    for chunks in steps:
        executor.launch(Step(chunks)).await_device()
    runner.adapters.known.pop(_BLANK, None)


@torch.inference_mode()
def warm_up_tower(tower: VisionTower, context: int) -> None:
    """Encode the largest square tile."""
    processor = tower.spec.processor
    tokens = min(context, tower.spec.tower.context_length // processor.merge_size**2)
    edge = math.isqrt(tokens) * processor.token_pixels
    deque(tower.encode(np.zeros((edge, edge, 3), np.uint8)), maxlen=0)


def _as_image(chunk: Chunk, projectors: int, width: int) -> Chunk:
    length = chunk.span.length
    request = replace(chunk.request, image_features=(torch.zeros(1, projectors, length, width),))
    span = chunk.span._replace(tiles=(TileRun(0, length, length, 0, 0),))
    return replace(chunk, request=request, span=span)


def _with_adapter(chunk: Chunk) -> Chunk:
    return replace(chunk, span=chunk.span._replace(adapter=(0, _BLANK)))


def _steps(config: EngineConfig, context: int) -> list[list[Chunk]]:
    budget, slots = config.step_tokens, config.max_num_seqs
    # Tiles and splits change with the size by factors of two or more, so these meet every kernel.
    sizes = {*(2**power for power in range(budget.bit_length())), slots, budget}
    steps = []
    for size in sorted({min(size, budget) for size in sizes}):
        # One plain row among the rest has their logits copied, which is the worst case.
        steps.append(
            [
                _chunk(slot, 1, _PLAIN if slot == 1 else _EVERY_FEATURE)
                for slot in range(min(size, slots))
            ]
        )
        lengths = [min(context - 1, size - start) for start in range(0, size, context - 1)][:slots]
        steps.append([_chunk(slot, length, _EVERY_FEATURE) for slot, length in enumerate(lengths)])
    return steps


def _chunk(slot: int, length: int, params: SamplingParams) -> Chunk:
    prompt = [0] * length
    span = Span(slot, start=0, stop=length)
    return Chunk(Request(prompt, params), span, array("i", prompt), range(length - 1), samples=True)
