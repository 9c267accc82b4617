"""Settles `--device auto`."""

from importlib.metadata import version
from importlib.util import find_spec
from typing import TypeVar

from lockstep.engine.config import EngineConfig
from lockstep.engine.errors import StartupError

Config = TypeVar("Config", bound=EngineConfig)


def with_device(config: Config, ranks: int, gpus: int) -> Config:
    """`config` with its device settled, for `ranks` on a machine that has `gpus`."""
    wants_cpu = config.kernels not in ("auto", "triton") or config.threads is not None
    device = (
        config.device if config.device != "auto" else "cuda" if gpus and not wants_cpu else "cpu"
    )
    if device == "cuda" and wants_cpu:
        setting = "--threads" if config.threads else f"--kernels {config.kernels}"
        raise StartupError(f"{setting} is for a CPU, but --device is cuda")
    if (device == "cuda" or config.kernels == "triton") and config.dtype == "float32":
        raise StartupError("the GPU kernels take --dtype bfloat16 or float16, not float32")
    if device == "cuda" and gpus == 0:
        raise StartupError("the ranks need a GPU each, and PyTorch sees none")
    if device == "cuda" and gpus < ranks:
        raise StartupError(
            f"{ranks} rank(s) need a GPU each, but PyTorch sees {gpus}: use fewer ranks"
        )
    return config.model_copy(update={"device": device})


def count_gpus() -> int:
    # Every CUDA build of PyTorch brings Triton. These two save an import.
    if find_spec("triton") is None or version("torch").endswith("+cpu"):
        return 0
    import torch

    return torch.cuda.device_count()
