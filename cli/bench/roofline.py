"""The most that this machine's CPU could do on a workload, given its bandwidth and arithmetic."""

import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import torch

from lockstep.cli.bench.workloads import Workload
from lockstep.engine.devices.host import cores
from lockstep.engine.families.spec import ModelSpec
from lockstep.kernels.cpu._native import Processor, instruction_sets
from lockstep.kernels.cpu.huge_pages import HugePages

_READ_BYTES = 2**30  # far more than any cache holds
_TRYING_S = 1  # on a shared host, a slow spell can outlast several tries


@dataclass(frozen=True)
class Machine:
    """What all the cores can do. Weights are multiplied as `factors`, and attention in float32."""

    cores: int
    read_bytes_per_s: float
    float32_flops: float
    factors: str
    matmul_flops: float

    @classmethod
    def measure(cls, factors: str) -> "Machine":
        """From loops that do nothing but load, or nothing but multiply in registers."""
        processor = Processor(instruction_sets()[0], cores(), False)
        memory = HugePages().apart(
            8 * cores(), _READ_BYTES // 32 // cores() + 1040, dtype=torch.float32
        )
        memory.fill_(1)
        read = _peak([partial(processor.read_at_peak, memory, streams) for streams in (1, 2, 4, 8)])
        flops = {
            kind: 2 * _peak([partial(processor.multiply_at_peak, kind)])
            for kind in {"float32", factors}
        }
        return cls(cores(), read, flops["float32"], factors, flops[factors])

    def ceiling(self, spec: ModelSpec, weight_bits: float, workload: Workload) -> float:
        """The most tokens a second, if a step takes the longer of its reading and its sums."""
        head, cached = spec.vocabulary_size * spec.hidden_size, spec.cached_bytes_per_token()
        unused = sum(each.size - each.size * each.used // each.copies for each in spec.matrices())
        weights = replace(spec, ties_embedding=True).parameters() - unused
        widths = Counter[int | None]()  # of all the queries that have each window
        for attention in spec.attention:
            widths[attention.window] += attention.query_heads * attention.head_size

        def step_s(positions: range) -> float:
            products = (weights - head) * len(positions) + head
            attention_products, cache_bytes = 0, 0.0
            for window, width in widths.items():
                keys = [min(position + 1, window or position + 1) for position in positions]
                attention_products += 2 * width * sum(keys)
                cache_bytes += cached * keys[-1] * width / widths.total()
            sums_s = 2 * (products / self.matmul_flops + attention_products / self.float32_flops)
            read_bytes = weights * weight_bits / 8 + workload.clients * cache_bytes
            return max(read_bytes / self.read_bytes_per_s, workload.clients * sums_s)

        later = range(workload.prompt_tokens, workload.context_tokens - 1)
        steps = [range(workload.prompt_tokens), *(range(each, each + 1) for each in later)]
        return workload.counted_tokens / sum(map(step_s, steps))


def _peak(ways: list[Callable[[], int]]) -> float:
    """The best rate of any try. Each way returns how much it did."""
    best, deadline = 0.0, time.perf_counter() + _TRYING_S
    while time.perf_counter() < deadline:
        for way in ways:
            began = time.perf_counter()
            best = max(best, way() / (time.perf_counter() - began))
    return best
