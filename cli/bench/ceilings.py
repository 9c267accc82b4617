"""Times what the GPU kernels are held against: a plain copy, and PyTorch's own attention."""

import time
import warnings
from collections.abc import Callable
from contextlib import suppress
from statistics import median

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from lockstep.kernels.interface import Batch, Kernels
from lockstep.kernels.layout import Heads, blocks_for

_BACKENDS = (SDPBackend.FLASH_ATTENTION, SDPBackend.CUDNN_ATTENTION, SDPBackend.EFFICIENT_ATTENTION)


def copy_bytes_per_s(device: torch.device, size_bytes: int) -> float:
    """Counts the bytes read and the bytes written."""
    source, target = torch.zeros(2, size_bytes, dtype=torch.uint8, device=device)
    return 2 * size_bytes / _seconds(lambda: target.copy_(source), device)


def prefill_attention_s(kernels: Kernels, heads: Heads, tokens: int) -> dict[str, float]:
    """Ours, and each PyTorch backend that takes the job."""
    device, blocks = kernels.device, blocks_for(tokens)

    def random(*shape: int) -> torch.Tensor:
        return torch.randn(shape, dtype=kernels.activation_type, device=device)

    qkv, out = random(tokens, heads.qkv_width), random(tokens, heads.queries * heads.size)
    cache = random(blocks, *kernels.cache_block_shape(heads))
    positions = torch.arange(tokens, dtype=torch.int32, device=device)
    table = torch.randperm(blocks, dtype=torch.int32, device=device)[None]
    batch = Batch(torch.zeros_like(positions), positions, table, positions.new_tensor([0, tokens]))
    times = {"lockstep": _seconds(lambda: kernels.attend(qkv, heads, batch, cache, out), device)}

    queries = random(1, heads.queries, tokens, heads.size)
    keys, values = random(2, 1, heads.key_values, tokens, heads.size)
    for backend in _BACKENDS:
        with suppress(RuntimeError), warnings.catch_warnings(action="ignore"), sdpa_kernel(backend):
            times[backend.name.lower()] = _seconds(
                lambda: scaled_dot_product_attention(
                    queries, keys, values, is_causal=True, enable_gqa=True
                ),
                device,
            )
    return times


def _seconds(operation: Callable[[], object], device: torch.device) -> float:
    def burst(calls: int) -> float:
        start = time.perf_counter()
        for _ in range(calls):
            operation()
        torch.get_device_module(device).synchronize()
        return (time.perf_counter() - start) / calls

    burst(1)  # compiles
    calls = max(1, int(0.05 / burst(1)))
    return median(burst(calls) for _ in range(5))
