import pytest

from lockstep.kernels.cpu._native import instruction_sets
from lockstep.kernels.cpu.kernels import CpuKernels


@pytest.fixture(params=instruction_sets())
def kernels(request):
    return CpuKernels(threads=2, instruction_set=request.param)


@pytest.fixture
def every_native_path():
    return [CpuKernels(threads, name) for name in instruction_sets() for threads in (1, 3)]
