"""What a process uses of its machine and of its GPU."""

from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING

import psutil

if TYPE_CHECKING:
    from lockstep.engine.devices.device import Device

ResourceUsage = dict[str, float]
"""By the names in `RESOURCE_METRICS`. A figure that cannot be had is left out."""

RESOURCE_METRICS = {
    "process_cpu_seconds_total": "Processor time of a rank or a gateway",
    "process_resident_memory_bytes": "Its resident memory",
    "process_open_fds": "Its open files and sockets",
    "lockstep:gpu_memory_used_bytes": "Memory in use on a rank's GPU, by any process",
    "lockstep:gpu_memory_total_bytes": "That GPU's memory",
    "lockstep:gpu_utilization": "Share of the time in which it ran a kernel, from 0 to 1",
    "lockstep:gpu_temperature_celsius": "Its temperature",
    "lockstep:gpu_power_watts": "The power that it draws",
}


def resource_usage(device: "Device | None" = None) -> ResourceUsage:
    process = psutil.Process()
    times = process.cpu_times()
    return {
        "process_cpu_seconds_total": times.user + times.system,
        "process_resident_memory_bytes": process.memory_info().rss,
        "process_open_fds": process.num_fds(),
        **(_gpu_usage(device.torch.index) if device and device.torch.type == "cuda" else {}),
    }


def _gpu_usage(index: int) -> ResourceUsage:
    """It asks NVML, and so never disturbs a stream or the capture of a graph."""
    from pynvml import NVMLError
    from torch import cuda

    readers: dict[str, Callable[[], float]] = {
        "lockstep:gpu_memory_used_bytes": lambda: cuda.device_memory_used(index),
        "lockstep:gpu_memory_total_bytes": lambda: cuda.get_device_properties(index).total_memory,
        "lockstep:gpu_utilization": lambda: cuda.utilization(index) / 100,
        "lockstep:gpu_temperature_celsius": lambda: cuda.temperature(index),
        "lockstep:gpu_power_watts": lambda: cuda.power_draw(index) / 1000,
    }
    usage = {}
    for name, read in readers.items():
        with suppress(NVMLError, RuntimeError):  # a MIG slice has no utilisation, for one
            usage[name] = float(read())
    return usage
