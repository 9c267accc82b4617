"""Measure the GPU path against the device's limits, on random weights, without Ray."""

import argparse
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from lockstep.cli.bench.shapes import SHAPES, write_shape
from lockstep.cli.bench.workloads import Workload
from lockstep.engine.config import EngineConfig
from lockstep.engine.devices.discovery import count_gpus, with_device
from lockstep.kernels.layout import Heads

_DECODING = [
    Workload("", clients, prompt_tokens=128, output_tokens=128) for clients in (1, 64, 256)
]
_PREFILL_TOKENS = 4096
_PREFILL_HEADS = Heads(queries=32, key_values=8, size=128, group_size=4)
_COPY_BYTES = 2**30


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--shape", action="append", choices=SHAPES, help="a size of Llama 3 (default: 1b and 8b)")
    add(
        "--tp",
        type=int,
        default=1,
        choices=range(1, 17),
        metavar="N",
        help="GPUs to use (default: 1)",
    )


def run(options: argparse.Namespace) -> None:
    wanted = EngineConfig(
        model="unset",
        device="cuda",
        load_format="dummy",
        tensor_parallel_size=options.tp,
        kv_cache_tokens=2**16,
    )
    config = with_device(wanted, options.tp, count_gpus())
    for line in report(config, {name: SHAPES[name] for name in options.shape or ["1b", "8b"]}):
        print(line, flush=True)


def report(config: EngineConfig, shapes: dict[str, dict[str, Any]]) -> Iterator[str]:
    import torch

    from lockstep.cli.bench.ceilings import copy_bytes_per_s, prefill_attention_s
    from lockstep.cli.bench.decoding import time_decoding
    from lockstep.engine.devices.choice import choose_kernels, open_device

    device = open_device(config, gpu_index=0, ranks_on_host=1)
    kernels = choose_kernels(config, device, torch.bfloat16)
    bandwidth = copy_bytes_per_s(device.torch, _COPY_BYTES)
    yield f"{kernels.description}; copy bandwidth {bandwidth / 1e9:.0f} GB/s"

    theirs = prefill_attention_s(kernels, _PREFILL_HEADS, _PREFILL_TOKENS)
    ours = theirs.pop("lockstep")
    for backend, seconds in theirs.items():
        yield (
            f"prefill attention, {_PREFILL_TOKENS} tokens: {ours * 1e3:.3f} ms, "
            f"{seconds / ours:.0%} of the rate of PyTorch's {backend}"
        )

    for name, shape in shapes.items():
        with tempfile.TemporaryDirectory() as folder:
            model = str(write_shape(shape, Path(folder)))
            exact, inexact = (
                time_decoding(config.model_copy(update={"model": model, "exact": each}), _DECODING)
                for each in (True, False)
            )
        share = exact.weight_bytes / exact.step_s[1] / bandwidth
        yield f"{name}, batch 1: weights are read at {share:.0%} of the copy bandwidth"
        for batch, seconds in exact.step_s.items():
            yield (
                f"{name}, batch {batch}: {batch / seconds:.0f} tokens/s, and "
                f"{batch / inexact.step_s[batch]:.0f} with --no-exact: "
                f"exactness costs {1 - inexact.step_s[batch] / seconds:.0%}"
            )
