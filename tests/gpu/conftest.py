"""The same tests run in Triton's interpreter (`-m triton`) and on a device (`-m gpu`)."""

import os
import runpy
from functools import cache
from pathlib import Path
from typing import NamedTuple

import pytest
import torch

TENSOR_CORES = Path(__file__).with_name("tensor_cores")


@cache
def patch_interpreter():
    return runpy.run_path(TENSOR_CORES / "sitecustomize.py")


class Target(NamedTuple):
    device: str
    dtype: str

    @property
    def settings(self):
        return {"kernels": "triton", "kv_cache_tokens": 1024, **self._asdict()}


@pytest.fixture(
    params=[
        pytest.param(Target("cpu", "float16"), marks=pytest.mark.triton),  # it has no bfloat16
        pytest.param(Target("cuda", "float16"), marks=pytest.mark.gpu),
        pytest.param(Target("cuda", "bfloat16"), marks=pytest.mark.gpu),
    ],
    ids="-".join,
)
def target(request):
    if request.param.device == "cuda":
        assert torch.cuda.is_available(), "`-m gpu` needs a GPU"
    else:
        request.getfixturevalue("interpreter")
    return request.param


@pytest.fixture
def interpreter(monkeypatch):
    assert os.environ.get("TRITON_INTERPRET") == "1", "run with CUDA_VISIBLE_DEVICES="
    patch_interpreter()
    monkeypatch.setenv("PYTHONPATH", str(TENSOR_CORES), prepend=os.pathsep)


@pytest.fixture
def dtype(target):
    return getattr(torch, target.dtype)


@pytest.fixture
def kernels(target, dtype):
    from lockstep.kernels.cuda.kernels import TritonKernels

    return TritonKernels(torch.device(target.device), dtype)


@pytest.fixture
def kernels_for(target, dtype):
    """Kernels that take the device to have this many multiprocessors, and TMA or none."""
    from lockstep.kernels.cuda.hardware import Hardware
    from lockstep.kernels.cuda.kernels import TritonKernels

    def make(multiprocessors, tma):
        device = torch.device(target.device)
        real = Hardware.of(device)
        capability = real.capability if tma else 80
        return TritonKernels(device, dtype, Hardware(real.name, capability, multiprocessors))

    return make


@pytest.fixture
def assert_close(dtype):
    """To within two roundings of the 16-bit type, on values of about 1."""
    rounding = 2 * torch.finfo(dtype).eps
    return lambda ours, theirs: torch.testing.assert_close(
        ours.float().cpu(), theirs.float(), rtol=rounding, atol=rounding
    )
