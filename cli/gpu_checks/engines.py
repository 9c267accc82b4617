"""The stages that run the whole engine, on random weights in a real model's shape."""

import gc
import os
import random
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from queue import SimpleQueue
from typing import Any

import torch

from lockstep.cli.bench.gpu.shapes import write_shape
from lockstep.cli.gpu_checks.sizes import Checks, Sizes, require
from lockstep.engine.devices.discovery import count_gpus
from lockstep.engine.errors import StartupError
from lockstep.engine.local import local_engine
from lockstep.engine.request import Output, Request, SamplingParams, Token
from lockstep.engine.text.grammars import regex_grammar

Replies = list[list[Token]]
Generate = Callable[[list[Request]], Replies]

_STARVED_BYTES = 2**31  # room to load half the model, and not for steps of 65,536 tokens


def real_shapes(sizes: Sizes) -> Checks:
    with _model(sizes) as model:
        expected = _lone_replies(sizes, model)
        yield "graphs and batches change no bit", partial(_same_bits, sizes, model, expected)
        chunked = {"max_num_batched_tokens": sizes.tokens // 15 + 3, "prompt_lookup": True}
        check = partial(_same_bits, sizes, model, expected, **chunked)
        yield "chunks and speculation change no bit", check
        if sizes.engine.device == "cuda":
            yield "a step never waits for the device", partial(_never_waits, sizes, model)
            yield "the heaviest load fits in all memory", partial(_heaviest_load, sizes, model)


def ranks(sizes: Sizes, size: int) -> Checks:
    """If there are too few GPUs, all ranks share one, and NCCL joins them through sockets."""
    one_gpu = count_gpus() < size
    if one_gpu:
        os.environ["NCCL_IB_DISABLE"] = "1"
    settings = {"tensor_parallel_size": size, "one_gpu": one_gpu}
    where = ", on one GPU" * one_gpu
    with _model(sizes) as model:
        same_bits = partial(_same_bits, sizes, model, _lone_replies(sizes, model), **settings)
        if size == 2:
            yield f"one rank's bits, eagerly{where}", partial(same_bits, enforce_eager=True)
        yield f"one rank's bits, with graphs{where}", same_bits
        if size == 2 and sizes.engine.device == "cuda":
            yield "a rank out of memory ends start-up", partial(_starve, sizes, model, **settings)


def _lone_replies(sizes: Sizes, model: str) -> Replies:
    with _engine(sizes, model, enforce_eager=True) as generate:
        return [generate([probe])[0] for probe in _probes(sizes)]


def _same_bits(sizes: Sizes, model: str, expected: Replies, **settings: Any) -> None:
    with _engine(sizes, model, **settings) as generate:
        for count in (0, *sizes.crowds):
            replies = generate(_crowd(sizes, count) + _probes(sizes))[count:]
            for ours, alone in zip(replies, expected, strict=True):
                pairs = enumerate(zip(ours, alone, strict=False))
                first = next(
                    (f"token {at}: {a} for {b}" for at, (a, b) in pairs if a != b), "the end"
                )
                require(ours == alone, f"beside {count} others, a reply differs at {first}")


def _never_waits(sizes: Sizes, model: str) -> None:
    with _engine(sizes, model) as generate:
        torch.cuda.set_sync_debug_mode("error")
        try:
            generate(_crowd(sizes, sizes.crowds[0]) + _probes(sizes))
        finally:
            torch.cuda.set_sync_debug_mode("default")


def _heaviest_load(sizes: Sizes, model: str) -> None:
    params = SamplingParams(
        max_tokens=8, min_tokens=8, logprobs=20, prompt_logprobs=20, repetition_penalty=1.1
    )
    with _engine(
        sizes, model, gpu_memory_utilization=1, kv_cache_tokens=None, max_num_seqs=512
    ) as generate:
        generate([Request(_prompt(sizes, 40, seed), params) for seed in range(600)])


def _starve(sizes: Sizes, model: str, **settings: Any) -> str:
    """This process is the leader, so the follower is left waiting for it in NCCL."""
    total_bytes = torch.cuda.get_device_properties(0).total_memory
    torch.cuda.set_per_process_memory_fraction(_STARVED_BYTES / total_bytes, 0)
    try:
        with _engine(sizes, model, max_num_batched_tokens=65_536, **settings):
            raise AssertionError("it started all the same")
    except StartupError as error:
        require("out of memory on rank 0" in str(error), f"it ended for another cause: {error}")
        return str(error)


def _probes(sizes: Sizes) -> list[Request]:
    common: dict[str, Any] = {"max_tokens": sizes.reply_tokens, "logprobs": 5, "seed": 1}
    long = SamplingParams(
        top_k=50, top_p=0.9, repetition_penalty=1.1, logit_bias={5: 1}, ignore_eos=True, **common
    )
    constrained = SamplingParams(grammar=regex_grammar("[a-m ]{500}"), **common)
    return [Request(_prompt(sizes, sizes.tokens, 0), long), Request([7, 8] * 3, constrained)]


def _crowd(sizes: Sizes, count: int) -> list[Request]:
    return [
        Request(_prompt(sizes, 7 * n, n), SamplingParams(max_tokens=1 + n % 90))
        for n in range(1, count + 1)
    ]


def _prompt(sizes: Sizes, length: int, seed: int) -> list[int]:
    return random.Random(seed).choices(range(1, sizes.model["vocab_size"]), k=length)


@contextmanager
def _model(sizes: Sizes) -> Iterator[str]:
    with tempfile.TemporaryDirectory() as folder:
        yield str(write_shape(sizes.model, Path(folder)))


@contextmanager
def _engine(sizes: Sizes, model: str, one_gpu: bool = False, **settings: Any) -> Iterator[Generate]:
    """Prefixes are not cached, so that every request computes its own."""
    gc.collect()  # an earlier engine's memory
    torch.cuda.empty_cache()
    usual = {"model": model, "kv_cache_tokens": 2**15, "enable_prefix_caching": False}
    deliveries: SimpleQueue[list[Output]] = SimpleQueue()

    def generate(requests: list[Request]) -> Replies:
        engine.submit(requests)
        replies: dict[str, list[Token]] = {request.id: [] for request in requests}
        unfinished = len(requests)
        while unfinished:
            for output in deliveries.get():
                if output.error:
                    raise output.error
                replies[output.request_id] += output.tokens
                unfinished -= output.is_last
        return list(replies.values())

    config = sizes.engine.model_copy(update=usual | settings)
    with local_engine(config, deliveries.put, one_gpu) as engine:
        yield generate
