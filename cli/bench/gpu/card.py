"""Measures what the card can do, and our two main kernels alone beside PyTorch's."""

import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from statistics import median

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from lockstep.cli.bench.gpu.figures import Card, KernelFigure
from lockstep.engine.distributed.shard import WHOLE
from lockstep.engine.families.spec import ModelSpec
from lockstep.kernels.interface import Kernels
from lockstep.kernels.layout import Heads, blocks_for
from lockstep.kernels.operands import Batch, Matrix

_BACKENDS = (SDPBackend.FLASH_ATTENTION, SDPBackend.CUDNN_ATTENTION, SDPBackend.EFFICIENT_ATTENTION)
_BURST_S = 0.05


@dataclass(frozen=True)
class Bench:
    kernels: Kernels

    def card(self, side: int) -> Card:
        """Measure the card. Bandwidth is the better of a copy's, counted both ways, and a sum's."""
        source, target = self._random(2, 8 * side, side)
        copy_s = self._seconds(partial(target.copy_, source))
        sum_s = self._seconds(source.view(torch.float32).sum)
        square = source[:side]
        matmul_s = self._seconds(partial(torch.mm, square, square.T, out=target[:side]))
        bytes_per_s = source.nbytes / min(copy_s / 2, sum_s)
        return Card(self.kernels.description, bytes_per_s, 2 * side**3 / matmul_s)

    def matmuls(self, shape: str, spec: ModelSpec, rows: int) -> KernelFigure:
        """Time one layer's four matmuls in turn, so that none finds its weights in L2."""
        sizes = []
        for block in spec.layers[0].blocks:
            *fused, last = block.matrices(spec.hidden_size, WHOLE)
            sizes.append((sum(each.outputs for each in fused), spec.hidden_size))
            sizes.append((last.outputs, last.inputs))
        calls = [
            (self._random(rows, inputs), self._random(size, inputs), self._random(rows, size))
            for size, inputs in sizes
        ]

        def ours() -> None:
            for x, weights, out in calls:
                self.kernels.linear(x, Matrix(weights, len(weights)), out)

        def theirs() -> None:
            for x, weights, out in calls:
                torch.mm(x, weights.T, out=out)

        name = f"a layer's matmuls, {rows} row(s)"
        return KernelFigure(shape, name, self._seconds(ours), "cuBLAS", self._seconds(theirs))

    def prefill_attention(self, shape: str, heads: Heads, tokens: int) -> Iterator[KernelFigure]:
        """Time prefill attention beside each PyTorch backend that takes the job."""
        kernels, blocks = self.kernels, blocks_for(tokens)
        qkv = self._random(tokens, heads.qkv_width)
        out = self._random(tokens, heads.queries * heads.size)
        cache = self._random(blocks, *kernels.cache_block_shape(heads))
        positions = torch.arange(tokens, dtype=torch.int32, device=kernels.device)
        table = torch.randperm(blocks, dtype=torch.int32, device=kernels.device)[None]
        starts = positions.new_tensor([0, tokens])
        batch = kernels.plan_attention(heads, Batch(positions * 0, positions, table, starts))
        ours = self._seconds(partial(kernels.attend, qkv, heads, batch, cache, out))

        queries = self._random(1, heads.queries, tokens, heads.size)
        keys, values = self._random(2, 1, heads.key_values, tokens, heads.size)
        attend = partial(
            scaled_dot_product_attention, queries, keys, values, is_causal=True, enable_gqa=True
        )
        for backend in _BACKENDS:
            with suppress(RuntimeError), warnings.catch_warnings(action="ignore"):
                with sdpa_kernel(backend):
                    theirs = self._seconds(attend)
                name = f"prefill attention, {tokens} tokens"
                yield KernelFigure(shape, name, ours, backend.name.lower(), theirs)

    def _random(self, *shape: int) -> Tensor:
        return torch.randn(shape, dtype=self.kernels.activation_type, device=self.kernels.device)

    def _seconds(self, operation: Callable[[], object]) -> float:
        """As a graph, since Python takes longer to launch a small kernel than a GPU to run it."""
        replay = self.kernels.capture(operation) or operation  # type: ignore[arg-type]

        def burst(calls: int) -> float:
            start = time.perf_counter()
            for _ in range(calls):
                replay()
            torch.get_device_module(self.kernels.device).synchronize()
            return (time.perf_counter() - start) / calls

        calls = max(1, int(_BURST_S / burst(1)))
        return median(burst(calls) for _ in range(3))
