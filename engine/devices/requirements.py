"""What the GPU kernels need of a machine. Start-up and `lockstep doctor` both check it here."""

import os
import shutil
import sysconfig
from importlib.metadata import version
from pathlib import Path
from typing import NamedTuple

import torch
from packaging.version import Version

_OLDEST_CAPABILITY = (8, 0)
_BLACKWELL = (10, 0)
# Earlier ones omit the fence between `cp.async` and a tensor core's read, and results then vary.
_OLDEST_TRITON_ON_BLACKWELL = Version("3.7.1")


class Problem(NamedTuple):
    fact: str
    fix: str


def gpu_problem(index: int) -> Problem | None:
    try:
        name = torch.cuda.get_device_name(index)
        capability = torch.cuda.get_device_capability(index)
    except RuntimeError as error:  # GPUs are counted without CUDA, so this is its first use
        fix = f"install an NVIDIA driver for CUDA {torch.version.cuda}"
        return Problem(str(error).partition("\n")[0].rstrip("."), fix)
    if capability < _OLDEST_CAPABILITY:
        return Problem(
            "{} has compute capability {}.{}, and the kernels need 8.0".format(name, *capability),
            "hide the older GPUs with $CUDA_VISIBLE_DEVICES, or use --device cpu",
        )
    if capability >= _BLACKWELL and Version(version("triton")) < _OLDEST_TRITON_ON_BLACKWELL:
        return Problem(
            f"{name} needs Triton {_OLDEST_TRITON_ON_BLACKWELL}, and this is {version('triton')}",
            "install PyTorch 2.13 or later, which brings it",
        )
    return None


def compiler_problem() -> Problem | None:
    compilers = [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"]  # as Triton looks
    if not any(map(shutil.which, compilers)):
        return Problem(
            f"Triton cannot build its launchers without {' or '.join(compilers)}",
            "install gcc, or name another C compiler in $CC",
        )
    if not Path(sysconfig.get_path("include"), "Python.h").exists():
        return Problem(
            "Triton cannot build its launchers without Python.h",
            "install Python's headers, such as python3-dev",
        )
    return None
