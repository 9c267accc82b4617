"""Time what a trainer relies on: a mix of adapters, a weight update, and verifying a reply."""

import argparse
import json
import logging
import random
import shutil
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import Any

from rich.table import Table

from lockstep.cli.bench.flags import add_rounds
from lockstep.cli.bench.server import time_server
from lockstep.cli.bench.tables import rendered
from lockstep.cli.bench.workloads import NO_SPECULATION, WORKLOADS, Measurement, Workload
from lockstep.cli.client.endpoint import Endpoint
from lockstep.cli.client.targets import private_server
from lockstep.cli.settings.flags import add_flags, given_flags
from lockstep.deployments.config import ModelConfig
from lockstep.engine.errors import LockstepError

logger = logging.getLogger(__name__)

_ADAPTERS, _RANK = 8, 16
_REPLY_TOKENS = 512


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help="a dense model's hub name or folder, in safetensors")
    add_rounds(parser)
    add_flags(parser, ModelConfig, unlisted=True)
    parser.epilog = "The model flags of `lockstep serve`, such as --tp, work too."


def run(options: argparse.Namespace) -> None:
    settings: dict[str, Any] = given_flags(options, ModelConfig) | {
        "enable_lora": True,
        "enable_weight_updates": True,
    }
    del settings["model"]
    with TemporaryDirectory(prefix="lockstep-bench-") as temporary:
        adapters, versions = _write_files(options.model, settings.get("revision"), Path(temporary))
        began = time.perf_counter()
        with private_server(options.model, NO_SPECULATION | settings) as (endpoint, _):
            start_s = time.perf_counter() - began
            for name, folder in adapters.items():
                endpoint.post(
                    "/v1/load_lora_adapter", {"lora_name": name, "lora_path": str(folder)}
                )
            rounds = [
                _round(endpoint, list(adapters), versions[n % 2]) for n in range(options.rounds)
            ]
    base, mixed, write_s, verify_s, update_s = map(median, zip(*rounds, strict=True))
    table = Table("", "Figure", "Beside", "Ratio", box=None)
    table.add_row(
        f"16 streams on {_ADAPTERS} adapters",
        f"{mixed:.1f} tokens/s",
        f"{base:.1f} on the base model",
        f"{mixed / base:.2f}",
    )
    table.add_row(
        "A weight update",
        f"{update_s:.2f} s",
        f"{start_s:.2f} s to start",
        f"{update_s / start_s:.2f}",
    )
    table.add_row(
        f"Verifying {_REPLY_TOKENS} tokens",
        f"{verify_s:.2f} s",
        f"{write_s:.2f} s to write them",
        f"{verify_s / write_s:.2f}",
    )
    print(rendered(table))


def _round(endpoint: Endpoint, adapters: list[str], weights: Path) -> tuple[float, ...]:
    def rate(workload: Workload) -> float:
        time_server(endpoint, replace(workload, prompt_tokens=8, output_tokens=4))
        return Measurement.of(workload, time_server(endpoint, workload)).tokens_per_s

    rates = rate(WORKLOADS["batch"]), rate(replace(WORKLOADS["batch"], models=tuple(adapters)))
    (prompt,) = WORKLOADS["single"].prompts()
    request = {
        "prompt": prompt,
        "max_tokens": _REPLY_TOKENS,
        "ignore_eos": True,
        "seed": random.getrandbits(32),
    }
    write_s, reply = _timed(
        partial(endpoint.post, "/v1/completions", request | {"return_token_ids": True})
    )
    # With another salt, it finds nothing in the prefix cache.
    claim = {
        "request": request | {"cache_salt": "audit"},
        "token_ids": reply["choices"][0]["token_ids"],
    }
    verify_s, verdict = _timed(partial(endpoint.post, "/v1/verify", claim))
    if not verdict["verified"]:
        raise LockstepError(f"a reply differs from itself at token {verdict['first_mismatch']}")

    def update() -> None:
        endpoint.post("/update_weights_from_disk", {"model_path": str(weights)})
        endpoint.post("/v1/completions", {"prompt": prompt[:1], "max_tokens": 1})

    figures = *rates, write_s, verify_s, _timed(update)[0]
    logger.info(
        "%.1f and %.1f tokens/s; written in %.2f s, verified in %.2f s; updated in %.2f s", *figures
    )
    return figures


def _timed(work: Callable[[], Any]) -> tuple[float, Any]:
    began, result = time.perf_counter(), work()
    return time.perf_counter() - began, result


def _write_files(
    model: str, revision: str | None, folder: Path
) -> tuple[dict[str, Path], list[Path]]:
    """Adapters with random float32 factors on every layer's matrices, and two versions to load."""
    import torch
    from safetensors.torch import load_file, save_file

    from lockstep.engine.checkpoint.metadata import Checkpoint

    checkpoint = Checkpoint.fetch(model, revision)
    adapters = {f"adapter-{number}": folder / f"adapter-{number}" for number in range(_ADAPTERS)}
    for place in adapters.values():
        place.mkdir()
        factors = {}
        for matrix in checkpoint.spec.matrices():
            factors[f"{matrix.name}.lora_A.weight"] = torch.randn(_RANK, matrix.inputs) / 100
            factors[f"{matrix.name}.lora_B.weight"] = torch.randn(matrix.outputs, _RANK) / 100
        save_file(factors, place / "adapter_model.safetensors")
        (place / "adapter_config.json").write_text(json.dumps({"r": _RANK, "lora_alpha": _RANK}))
    # One that differs only in a file's metadata is another version, and is loaded in full.
    changed = shutil.copytree(checkpoint.folder, folder / "changed")
    first = changed / checkpoint.format.weight_files()[0].name
    save_file({name: it.clone() for name, it in load_file(first).items()}, first, {"step": "1"})
    return adapters, [changed, checkpoint.folder]
