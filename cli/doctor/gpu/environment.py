"""The first stage: what the machine has, and whether it can launch one kernel."""

import os
import platform
import shutil
import subprocess
from functools import partial
from importlib.metadata import distributions
from typing import Any

import torch

from lockstep.cli.doctor import checks
from lockstep.cli.doctor.gpu.kernels import kernels_of
from lockstep.cli.doctor.gpu.sizes import Checks, Sizes, require
from lockstep.engine.core.fingerprint import build_id
from lockstep.engine.devices.discovery import count_gpus

_TELLING_VARIABLES = ("CUDA_", "NCCL_", "PYTORCH_", "TORCH_NCCL_", "TRITON_")
_PACKAGES = ("lockstep-serve", "torch", "triton", "numpy", "transformers", "llguidance")


def run(sizes: Sizes) -> Checks:
    yield "versions", _versions
    yield "GPUs", partial(_gpus, sizes)
    for name in ("Kernels", "NCCL", "Shared memory"):
        yield name, partial(_fact, name)
    if count_gpus() or sizes.engine.device == "cpu":
        yield "one kernel", partial(_launch, sizes)


def _versions() -> dict[str, Any]:
    query = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]
    has_driver = shutil.which(query[0])
    drivers = subprocess.run(query, capture_output=True, text=True).stdout if has_driver else ""
    found = {
        name: next((each.version for each in distributions(name=name)), None) for name in _PACKAGES
    }
    return found | {
        "build": build_id(),
        "python": platform.python_version(),
        "system": platform.platform(),
        "cuda": torch.version.cuda,
        "driver": drivers.partition("\n")[0] or None,
        "variables": {
            name: value for name, value in os.environ.items() if name.startswith(_TELLING_VARIABLES)
        },
    }


def _gpus(sizes: Sizes) -> list[str]:
    if sizes.engine.device == "cpu":
        return ["the interpreter"]
    finding = checks.devices()
    require(count_gpus() and finding.verdict != "failed", _told(finding))
    gpus = map(torch.cuda.get_device_properties, range(count_gpus()))
    return [
        f"{each.name}, sm_{each.major}{each.minor}, {each.total_memory >> 20} MiB" for each in gpus
    ]


def _fact(name: str) -> str:
    finding = checks.CHECKS[name]()
    require(finding.verdict != "failed", _told(finding))
    return _told(finding)


def _told(finding: checks.Finding) -> str:
    return f"{finding.fact}: {finding.fix}" if finding.fix else finding.fact


def _launch(sizes: Sizes) -> str:
    kernels = kernels_of(sizes)
    logits = torch.zeros(1, 1, device=kernels.device)
    kernels.log_sum_exp(logits, result := logits.new_ones(1))
    require(abs(result.item()) < 1e-6, f"log(exp(0)) came out as {result.item()}")
    return kernels.description
