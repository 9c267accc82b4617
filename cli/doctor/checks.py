"""What `lockstep doctor` looks at. Nothing here uses the network or starts Ray."""

import os
import platform
import shutil
import socket
import tempfile
from collections import Counter
from collections.abc import Callable
from importlib.metadata import requires, version
from pathlib import Path
from typing import Literal, NamedTuple

from lockstep.engine.devices import host
from lockstep.engine.devices.discovery import count_gpus

_GIB = 2**30
_SHARED_MEMORY = Path("/dev/shm")
_NVIDIA_DRIVER = Path("/proc/driver/nvidia/version")
_FOR_RAY_BYTES = 256 * 2**20
_FOR_NCCL_BYTES = 512 * 2**20
_ROOM_FOR_A_MODEL_BYTES = 16 * _GIB


class Finding(NamedTuple):
    verdict: Literal["ok", "warning", "failed"]
    fact: str
    fix: str = ""


def system() -> Finding:
    fact = f"{platform.system()} {platform.machine()}, Python {platform.python_version()}"
    if platform.system() != "Linux":
        return Finding("failed", fact, "use Linux, WSL2 or the Docker image")
    memory = host.memory()
    room = f"{_size(memory.free_bytes)} free of {_size(memory.total_bytes)}"
    return Finding("ok", f"{fact}, {host.cores()} core(s), {room}")


def kernels() -> Finding:
    try:
        from lockstep.kernels.cpu._native import instruction_sets
    except ImportError as error:
        fix = "install a C++17 compiler, and then Lockstep again"
        return Finding("failed", f"the C++ kernels do not load: {error}", fix)
    if (best := instruction_sets()[0]) == "portable":
        fix = "use a CPU with AVX2 or Arm's dot products, or let the virtual machine see its host's"
        return Finding("warning", "C++ portable, which is the slowest path", fix)
    if not count_gpus():
        return Finding("ok", f"C++ {best}")

    from lockstep.engine.devices.requirements import compiler_problem

    if problem := compiler_problem():
        return Finding("failed", *problem)
    return Finding("ok", f"Triton {version('triton')} on GPUs, C++ {best} on the CPU")


def devices() -> Finding:
    import torch

    from lockstep.engine.devices.requirements import gpu_problem

    fact = f"PyTorch {torch.__version__} sees no GPU, so models run on the CPU"
    if not (gpus := range(count_gpus())):
        if not _NVIDIA_DRIVER.exists():
            return Finding("ok", fact)
        if torch.version.cuda is None:
            return Finding("warning", fact, "install a CUDA build of PyTorch")
        return Finding("warning", fact, "check $CUDA_VISIBLE_DEVICES, or give Docker --gpus all")
    if problem := next(filter(None, map(gpu_problem, gpus)), None):
        return Finding("failed", *problem)
    kinds = Counter(map(torch.cuda.get_device_name, gpus))
    fact = ", ".join(f"{count} x {kind}" for kind, count in kinds.items())
    if len(kinds) > 1:
        fix = "show one kind with $CUDA_VISIBLE_DEVICES"
        return Finding("warning", f"{fact}; different kinds may give different bits", fix)
    return Finding("ok", fact)


def nccl() -> Finding:
    import torch

    from lockstep.engine.devices.requirements import locked_memory_problem

    if not (gpus := range(count_gpus())):
        return Finding("ok", "not needed: CPU ranks use shared memory and Gloo")
    if not torch.distributed.is_nccl_available():
        return Finding("failed", "this PyTorch has none", "install PyTorch's own CUDA build")
    fact = "NCCL " + ".".join(map(str, torch.cuda.nccl.version()))
    present = [name for _, name in socket.if_nameindex()]
    if (wanted := os.environ.get("NCCL_SOCKET_IFNAME")) and not _nccl_interfaces(wanted, present):
        fix = f"set it to one of {', '.join(present)}"
        return Finding("failed", f"{fact}; NCCL_SOCKET_IFNAME={wanted} matches nothing", fix)
    if problem := locked_memory_problem():  # only a group that spans machines is refused
        return Finding("warning", f"{fact}; {problem.fact}", problem.fix)
    if not all(torch.cuda.can_device_access_peer(a, b) for a in gpus for b in gpus if a < b):
        fix = "prefer replicas to a larger --tp; `nvidia-smi topo -m` shows the links"
        return Finding("warning", f"{fact}; some GPUs reach each other only through the host", fix)
    return Finding("ok", fact)


def shared_memory() -> Finding:
    free_bytes = shutil.disk_usage(_SHARED_MEMORY).free if _SHARED_MEMORY.is_dir() else 0
    fact = f"{_size(free_bytes)} free in {_SHARED_MEMORY}"
    fix = "give Docker --shm-size 2g, or raise the chart's sharedMemory"
    if count_gpus() > 1 and free_bytes < _FOR_NCCL_BYTES:
        return Finding("failed", f"{fact}; NCCL may run out", fix)
    if free_bytes < _FOR_RAY_BYTES:
        return Finding("warning", f"{fact}; Ray will use a file on disk instead", fix)
    return Finding("ok", fact)


def ray() -> Finding:
    from packaging.requirements import Requirement

    wanted = next(
        each for each in map(Requirement, requires("lockstep-serve") or ()) if each.name == "ray"
    )
    fact = f"Ray {version('ray')}"
    if not wanted.specifier.contains(version("ray"), prereleases=True):
        return Finding("failed", fact, f"run pip install '{wanted}'")
    import ray.serve  # noqa: F401

    return Finding("ok", f"{fact}; every node needs the same Ray and Python")


def hub_cache() -> Finding:
    from huggingface_hub import constants

    cache = Path(constants.HF_HUB_CACHE).absolute()
    nearest = next(folder for folder in (cache, *cache.parents) if os.path.exists(folder))  # noqa: PTH110
    fact = f"{len(list(cache.glob('models--*')))} model(s) in {cache}"
    if constants.HF_HUB_OFFLINE:
        return Finding("ok", f"{fact}; $HF_HUB_OFFLINE forbids downloads")
    try:
        tempfile.TemporaryFile(dir=nearest).close()
    except OSError as error:
        fix = "set $HF_HOME to a folder that you can write to"
        return Finding("failed", f"cannot write to {cache}: {error.strerror}", fix)
    free_bytes = shutil.disk_usage(nearest).free
    fact += f", with {_size(free_bytes)} free"
    if free_bytes < _ROOM_FOR_A_MODEL_BYTES:
        fix = "set $HF_HOME to a folder on a larger disk"
        return Finding("warning", f"{fact}, too little for a 7B model", fix)
    return Finding("ok", fact)


CHECKS: dict[str, Callable[[], Finding]] = {
    "System": system,
    "Kernels": kernels,
    "Devices": devices,
    "NCCL": nccl,
    "Shared memory": shared_memory,
    "Ray": ray,
    "Hub cache": hub_cache,
}


def _nccl_interfaces(setting: str, present: list[str]) -> list[str]:
    """NCCL takes a list of prefixes: whole names after `=`, and those to leave out after `^`."""
    excludes, listed = setting.startswith("^"), setting.removeprefix("^")
    matches = str.__eq__ if listed.startswith("=") else str.startswith
    names = listed.removeprefix("=").split(",")
    return [each for each in present if any(matches(each, name) for name in names) != excludes]


def _size(size_bytes: int) -> str:
    return f"{size_bytes / _GIB:.1f} GiB" if size_bytes >= _GIB else f"{size_bytes >> 20} MiB"
