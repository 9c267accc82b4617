"""What the GPU kernels need of a machine. Start-up and `lockstep doctor` both check it here."""

import os
import resource
import shutil
import sysconfig
from importlib.metadata import version
from pathlib import Path
from typing import NamedTuple

import torch
from packaging.version import Version

from lockstep.engine.errors import StartupError

_OLDEST_CAPABILITY = (8, 0)
_BLACKWELL = (10, 0)
# Earlier ones omit the fence between `cp.async` and a tensor core's read, and results then vary.
_OLDEST_TRITON_ON_BLACKWELL = Version("3.7.1")
_OLDEST_DRIVERS = {"12": 525, "13": 580}  # by CUDA's major version

_RDMA_DEVICES = Path("/dev/infiniband")
_RDMA_ADAPTERS = Path("/sys/class/infiniband")
_PROCESS_STATUS = Path("/proc/self/status")
_CAP_IPC_LOCK = 1 << 14
_LEAST_LOCKABLE_BYTES = 2**30  # container runtimes default to 64 MiB or less


class Problem(NamedTuple):
    fact: str
    fix: str


def gpu_problem(index: int) -> Problem | None:
    try:
        name = torch.cuda.get_device_name(index)
        capability = torch.cuda.get_device_capability(index)
    except RuntimeError as error:  # GPUs are counted without CUDA, so this is its first use
        fix = f"install an NVIDIA driver for CUDA {torch.version.cuda}"
        if oldest := _OLDEST_DRIVERS.get(str(torch.version.cuda).partition(".")[0]):
            fix += f", {oldest} or later"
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


def locked_memory_problem() -> Problem | None:
    """Whether RDMA, which NCCL takes wherever it finds it, could not lock its buffers."""
    _, limit_bytes = resource.getrlimit(resource.RLIMIT_MEMLOCK)
    is_ample = limit_bytes == resource.RLIM_INFINITY or limit_bytes >= _LEAST_LOCKABLE_BYTES
    if is_ample or not _uses_rdma() or _may_lock_beyond_limit():
        return None
    return Problem(
        f"RDMA needs locked memory, and the memlock limit is {limit_bytes >> 10} KiB",
        "lift it (Docker: --ulimit memlock=-1; Kubernetes: LimitMEMLOCK=infinity in the service "
        "of the node's container runtime), or do without RDMA by NCCL_IB_DISABLE=1",
    )


def require_lockable_memory() -> None:
    """Ready a group that spans machines for RDMA: raise the soft limit to the hard one."""
    if problem := locked_memory_problem():
        raise StartupError(f"{problem.fact}: {problem.fix}")
    _, limit_bytes = resource.getrlimit(resource.RLIMIT_MEMLOCK)
    resource.setrlimit(resource.RLIMIT_MEMLOCK, (limit_bytes, limit_bytes))


def _uses_rdma() -> bool:
    is_off = os.environ.get("NCCL_IB_DISABLE", "0") not in ("", "0")
    if is_off or os.environ.get("NCCL_NET", "").lower() == "socket":
        return False
    states = (port.read_text() for port in _RDMA_ADAPTERS.glob("*/ports/*/state"))
    return any(_RDMA_DEVICES.glob("uverbs*")) and any("ACTIVE" in state for state in states)


def _may_lock_beyond_limit() -> bool:
    """A container's added capabilities take effect only for root."""
    fields = dict(line.split(":", 1) for line in _PROCESS_STATUS.read_text().splitlines())
    return bool(int(fields["CapEff"], 16) & _CAP_IPC_LOCK)
