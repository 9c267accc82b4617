"""The most that this machine's CPU could do on a workload, given its bandwidth and arithmetic."""

import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch

from lockstep.cli.bench.workloads import Workload
from lockstep.engine.devices.host import cores
from lockstep.engine.families.spec import ModelSpec

_READ_BYTES = 2**30  # far more than any cache holds
_MATRIX_SIZE = 1536
_TRYING_S = 2  # on a shared host, a slow spell can outlast several tries


@dataclass(frozen=True)
class Machine:
    cores: int
    read_bytes_per_s: float
    float32_flops: float

    @classmethod
    def measure(cls) -> "Machine":
        """Measure this machine two ways, since PyTorch's libraries favour some processors."""
        torch.set_num_threads(cores())
        memory, square = torch.ones(_READ_BYTES // 4096, 1024), torch.ones(2 * [_MATRIX_SIZE])
        reads: list[Callable[[], torch.Tensor]] = [memory.sum, lambda: memory @ memory[0]]
        matmuls = [lambda: square @ square]
        if torch.backends.mkldnn.is_available():
            blocked = square.to_mkldnn()
            matmuls.append(lambda: torch.nn.functional.linear(blocked, blocked))
        return cls(cores(), _READ_BYTES / _least_s(reads), 2 * _MATRIX_SIZE**3 / _least_s(matmuls))

    def ceiling(self, spec: ModelSpec, weight_bits: float, workload: Workload) -> float:
        """The most tokens a second, if a step takes the longer of its reading and its sums."""
        head, cached = spec.vocabulary_size * spec.hidden_size, spec.cached_bytes_per_token()
        unused = sum(each.size - each.size * each.used // each.copies for each in spec.matrices())
        weights = replace(spec, ties_embedding=True).parameters() - unused
        widths = Counter[int | None]()  # of all the queries that have each window
        for attention in spec.attention:
            widths[attention.window] += attention.query_heads * attention.head_size

        def step_s(positions: range) -> float:
            products, cache_bytes = (weights - head) * len(positions) + head, 0.0
            for window, width in widths.items():
                keys = [min(position + 1, window or position + 1) for position in positions]
                products += 2 * width * sum(keys)
                cache_bytes += cached * keys[-1] * width / widths.total()
            return max(
                (weights * weight_bits / 8 + workload.clients * cache_bytes)
                / self.read_bytes_per_s,
                2 * workload.clients * products / self.float32_flops,
            )

        later = range(workload.prompt_tokens, workload.context_tokens - 1)
        steps = [range(workload.prompt_tokens), *(range(each, each + 1) for each in later)]
        return workload.counted_tokens / sum(map(step_s, steps))


def _least_s(operations: list[Callable[[], torch.Tensor]]) -> float:
    times: list[float] = []
    while sum(times) < _TRYING_S:
        for operation in operations:
            began = time.perf_counter()
            operation()
            times.append(time.perf_counter() - began)
    return min(times)
