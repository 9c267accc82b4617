"""Picks a device and a kernel path. A path is imported only if it is chosen."""

import os

import torch

from lockstep.engine.config import EngineConfig
from lockstep.engine.devices import host
from lockstep.engine.devices.device import Device, Gpu
from lockstep.engine.errors import StartupError
from lockstep.kernels.interface import FP8_CACHE, Kernels
from lockstep.kernels.reference import ReferenceKernels

NARROW_TYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16}


def open_device(config: EngineConfig, gpu_index: int, ranks_on_host: int) -> Device:
    if config.device == "cuda":
        return Gpu(gpu_index, config.step_timeout)
    return Device(ranks_on_host)


def choose_kernels(config: EngineConfig, device: Device, stored_type: torch.dtype) -> Kernels:
    if isinstance(device, Gpu) or config.kernels == "triton":
        return _triton_kernels(config, device, stored_type)
    threads = config.threads or max(1, host.cores() // device.ranks_on_host)
    if config.kernels == "reference":
        torch.set_num_threads(threads)
        return ReferenceKernels()

    from lockstep.kernels.cpu.kernels import CpuKernels

    torch.set_num_threads(1)  # its idle threads would spin on the kernels' cores
    instruction_set = None if config.kernels == "auto" else config.kernels
    try:
        return CpuKernels(threads, instruction_set, rounds_inputs=config.dtype == "bfloat16")
    except ValueError as error:
        raise StartupError(str(error)) from error


def activation_type(config: EngineConfig, device: Device, stored_type: torch.dtype) -> torch.dtype:
    if not (isinstance(device, Gpu) or config.kernels == "triton"):
        return torch.float32
    as_stored = torch.float16 if stored_type == torch.float16 else torch.bfloat16
    return NARROW_TYPES.get(config.dtype, as_stored)


def choose_cache_type(config: EngineConfig, kernels: Kernels) -> torch.dtype:
    if config.kv_cache_dtype != "auto":
        return FP8_CACHE if config.kv_cache_dtype == "fp8" else torch.int8
    return NARROW_TYPES.get(config.dtype, kernels.activation_type)


def _triton_kernels(config: EngineConfig, device: Device, stored_type: torch.dtype) -> Kernels:
    if not isinstance(device, Gpu) and os.environ.get("TRITON_INTERPRET") != "1":
        raise StartupError("--kernels triton needs a GPU, or TRITON_INTERPRET=1")

    from lockstep.kernels.cuda.kernels import CublasKernels, TritonKernels

    path = TritonKernels if config.exact else CublasKernels
    return path(device.torch, activation_type(config, device, stored_type))
