"""The stages that run the whole engine, on random weights in a real model's shape."""

import gc
import os
import random
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import zip_longest
from pathlib import Path
from queue import SimpleQueue
from typing import Any

import torch

from lockstep.cli.bench.gpu.shapes import SHAPES, Shape, write_shape
from lockstep.cli.doctor.gpu.sizes import Checks, Sizes, require
from lockstep.engine.client.local import local_engine
from lockstep.engine.core.loop import Engine
from lockstep.engine.devices.discovery import count_gpus
from lockstep.engine.errors import StartupError
from lockstep.engine.request import Output, Request, SamplingParams
from lockstep.engine.text.grammars import regex_grammar

_SMALL = {
    "vocab_size": 320,
    "hidden_size": 128,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 64,
    "max_position_embeddings": 256,
    "initializer_range": 0.1,
}
_SMALL_DENSE = SHAPES["8b"] | _SMALL
_SMALL_MIXTURE = SHAPES["moe-128"] | _SMALL | {"num_local_experts": 4, "num_experts_per_tok": 2}
_LARGEST_ERROR = 0.1  # unrelated log-probabilities of these models differ by about 1
_STARVED_BYTES = 2**31  # room to load half the model, and not for steps of 65,536 tokens

_lone_replies: dict[str, list[Output]] = {}  # by model


def real_shapes(sizes: Sizes) -> Checks:
    yield "a small model matches the reference", partial(_matches_reference, sizes, _SMALL_DENSE)
    mixture = partial(_matches_reference, sizes, _SMALL_MIXTURE, quantization="int8")
    yield "a small quantised mixture matches the reference", mixture
    with _model(sizes.model) as model:
        same_bits = partial(_same_bits, sizes, model)
        yield "graphs and batches change no bit", same_bits
        chunked = partial(
            same_bits, max_num_batched_tokens=sizes.tokens // 15 + 7, prompt_lookup=True
        )
        yield "chunks and speculation change no bit", chunked
        if sizes.engine.device == "cuda":
            yield "a step never waits for the device", partial(_never_waits, sizes, model)
            yield "the heaviest load fits in all memory", partial(_heaviest_load, sizes, model)


def ranks(sizes: Sizes, size: int) -> Checks:
    """Compare several ranks with one. With too few GPUs, they share one, joined by sockets."""
    one_gpu = count_gpus() < size
    if one_gpu:
        os.environ["NCCL_IB_DISABLE"] = "1"
    settings: dict[str, Any] = {"tensor_parallel_size": size, "one_gpu": one_gpu}
    where = ", on one GPU" if one_gpu else ""
    with _model(sizes.model) as model:
        same_bits = partial(_same_bits, sizes, model, **settings)
        if size == 2:
            yield f"one rank's bits, eagerly{where}", partial(same_bits, enforce_eager=True)
        yield f"one rank's bits, with graphs{where}", same_bits
        if size == 2 and sizes.engine.device == "cuda":
            yield "a rank out of memory ends start-up", partial(_starve, sizes, model, **settings)


def _matches_reference(sizes: Sizes, shape: Shape, **settings: Any) -> float:
    """The weights are saved, since a GPU and a CPU would draw different ones from a seed."""
    from transformers import AutoConfig, AutoModelForCausalLM

    params = SamplingParams(max_tokens=0, prompt_logprobs=0)
    prompt = random.Random(0).choices(range(shape["vocab_size"]), k=min(sizes.tokens, 100))
    scores = []
    with _model(shape) as model:
        torch.manual_seed(0)
        weights = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(model))
        weights.save_pretrained(model)
        settings["load_format"] = "auto"
        for each in (settings, {**settings, "device": "cpu", "kernels": "reference"}):
            with _engine(sizes, model, **each) as driver:
                (output,) = driver.run(Request(prompt, params))
            scores.append(torch.tensor([token.logprob for token in output.prompt_tokens]))
    # The median, since a rounding may rightly send a token to another expert.
    error = float((scores[0] - scores[1]).abs().median())
    require(error < _LARGEST_ERROR, f"log-probabilities differ by {error:.2f}")
    return error


def _same_bits(sizes: Sizes, model: str, **settings: Any) -> None:
    """As those of each probe alone on one rank, with no graphs."""
    if model not in _lone_replies:
        with _engine(sizes, model, enforce_eager=True) as driver:
            _lone_replies[model] = [driver.run(probe)[0] for probe in _probes(sizes)]
    with _engine(sizes, model, **settings) as driver:
        for count in (0, *sizes.crowds):
            outputs = driver.run(*_probes(sizes), *_crowd(sizes, count))
            for output, alone in zip(outputs, _lone_replies[model], strict=False):
                for at, (ours, theirs) in enumerate(zip_longest(output.tokens, alone.tokens)):
                    require(ours == theirs, f"beside {count}, token {at} is {ours}, not {theirs}")
        if settings.get("prompt_lookup"):  # a CPU has rows to spare only for a lone request
            (output,) = driver.run(_probes(sizes)[-1])
            require(output.tokens == _lone_replies[model][-1].tokens, "speculation changed a reply")
            require(driver.engine.load.accepted_tokens, "no speculated token was accepted")


def _never_waits(sizes: Sizes, model: str) -> None:
    with _engine(sizes, model) as driver:
        torch.cuda.set_sync_debug_mode("error")
        try:
            driver.run(*_probes(sizes), *_crowd(sizes, sizes.crowds[0]))
        finally:
            torch.cuda.set_sync_debug_mode("default")


def _heaviest_load(sizes: Sizes, model: str) -> None:
    params = SamplingParams(
        max_tokens=8, min_tokens=8, logprobs=20, prompt_logprobs=20, repetition_penalty=1.1
    )
    with _engine(
        sizes, model, gpu_memory_utilization=1, kv_cache_tokens=None, max_num_seqs=512
    ) as driver:
        driver.run(*(Request(_prompt(sizes, 40, seed), params) for seed in range(600)))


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
    repeating = SamplingParams(allowed_token_ids=[9], **common)  # so that speculation is right
    prompts = _prompt(sizes, sizes.tokens, 0), [7, 8] * 3, [9] * 4
    return list(map(Request, prompts, (long, constrained, repeating)))


def _crowd(sizes: Sizes, count: int) -> list[Request]:
    """All fit the cache. They end one by one, so that the probes meet batches of every size."""
    return [
        Request(
            _prompt(sizes, 1 + n % 40, n),
            SamplingParams(max_tokens=1 + n * sizes.reply_tokens // count, ignore_eos=True),
        )
        for n in range(count)
    ]


def _prompt(sizes: Sizes, length: int, seed: int) -> list[int]:
    return random.Random(seed).choices(range(1, sizes.model["vocab_size"]), k=length)


@contextmanager
def _model(shape: Shape) -> Iterator[str]:
    with tempfile.TemporaryDirectory() as folder:
        yield str(write_shape(shape, Path(folder)))


@contextmanager
def _engine(
    sizes: Sizes, model: str, one_gpu: bool = False, **settings: Any
) -> Iterator["_Driver"]:
    """Prefixes are not cached, so that every request computes its own."""
    gc.collect()  # an earlier engine's memory
    torch.cuda.empty_cache()
    usual = {"model": model, "kv_cache_tokens": 2**15, "enable_prefix_caching": False}
    deliveries: SimpleQueue[list[Output]] = SimpleQueue()
    config = sizes.engine.model_copy(update=usual | settings)
    with local_engine(config, deliveries.put, one_gpu) as engine:
        yield _Driver(engine, deliveries)


@dataclass(frozen=True)
class _Driver:
    engine: Engine
    deliveries: SimpleQueue[list[Output]]

    def run(self, *requests: Request) -> list[Output]:
        """Each request's outputs, joined. Any error is raised."""
        self.engine.submit(list(requests))
        joined = {request.id: Output(request.id) for request in requests}
        while not all(each.is_last for each in joined.values()):
            for output in self.deliveries.get():
                if output.error:
                    raise output.error
                joined[output.request_id].extend(output)
        return list(joined.values())
