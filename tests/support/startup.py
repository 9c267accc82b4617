"""Starts ranks on the CPU as they start on a GPU, warm-up included, with a fault planted in one."""

import os
import signal
import time
from contextlib import ExitStack, contextmanager
from unittest import mock

import torch

from lockstep.engine.client import local
from lockstep.engine.core import start, weights
from lockstep.engine.devices.device import Device, Gpu
from lockstep.engine.worker.model_runner import ModelRunner
from lockstep.kernels.cpu.kernels import CpuKernels

allocate_cache = ModelRunner.allocate_cache


class CpuAsGpu(Gpu):
    __init__, activate, memory = Device.__init__, Device.activate, Device.memory
    upload, download, fence = Device.upload, Device.download, Device.fence


def run_out_of_memory(*_):
    raise torch.OutOfMemoryError("CUDA out of memory")


def allocate_no_real_cache(runner, blocks, dtype):
    (run_out_of_memory if blocks["full"] else allocate_cache)(runner, blocks, dtype)


FAULTS = {
    "joining": (start, "form_group", run_out_of_memory),
    "warming up": (ModelRunner, "run", run_out_of_memory),
    "allocating the cache": (ModelRunner, "allocate_cache", allocate_no_real_cache),
    "dying": (ModelRunner, "run", lambda *_: os.kill(os.getpid(), signal.SIGKILL)),
}


@contextmanager
def as_gpu(fault=None):
    with ExitStack() as stack:
        stack.enter_context(mock.patch.object(start, "open_device", lambda *_: CpuAsGpu()))
        stack.enter_context(mock.patch.object(weights, "choose_kernels", lambda *_: CpuKernels(1)))
        if fault:
            stack.enter_context(mock.patch.object(*FAULTS[fault]))
        yield


def follow(faults, config, endpoint, number, *rest):
    """It outlives its failure, as a Ray actor does, so its exit tells its peers nothing."""
    with as_gpu(faults.get(number)):
        local._follow(config, endpoint, number, *rest)
    time.sleep(600)
