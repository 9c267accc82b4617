"""Launches the Triton kernels, one at a time or as a CUDA graph."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, Self
from weakref import WeakSet

import torch
from torch import Tensor

from lockstep.kernels.cuda import (
    bitmask,
    experts,
    linear_attention,
    lora,
    penalties,
    previous,
    rope,
    rowwise,
    sampling,
)
from lockstep.kernels.cuda.attention import Attention
from lockstep.kernels.cuda.hardware import Hardware
from lockstep.kernels.cuda.launch import Launch
from lockstep.kernels.cuda.matmul import Epilogue, Matmuls
from lockstep.kernels.interface import Kernels
from lockstep.kernels.layout import BLOCK_TOKENS, Activation, Heads
from lockstep.kernels.operands import (
    SOFTMAX_ROUTER,
    Batch,
    ExpertGroups,
    LatentCache,
    Matrix,
    Norm,
    Recurrence,
    Router,
    Routing,
    SamplingTable,
    lora_copies,
)

_MOST_SEQUENCES = 4096
_STORE = Epilogue("store")


class TritonKernels(Kernels):
    """The Triton back end. On a CPU device it needs Triton's interpreter, which is for tests."""

    # From 256 on, padding only fills a matmul's last tile. A step of more than these keeps a GPU
    # busy for longer than Python takes to launch it.
    capture_sizes = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 192, *range(256, 2049, 128))
    mixed_capture_sizes = capture_sizes[2:]
    captures_pytorch = True
    reads_rank_major = True
    _matmuls_by = "Triton"
    _by_adapter: tuple[ExpertGroups, int] | None = None

    def __init__(
        self, device: torch.device, activation_type: torch.dtype, hardware: Hardware | None = None
    ) -> None:
        self.device, self.activation_type = device, activation_type
        hardware = hardware or Hardware.of(device)
        self.description = f"{self._matmuls_by}, {activation_type}, on {hardware.name}"
        self._matmuls = Matmuls(device, hardware)
        self._attention = Attention(device, hardware)
        self._counting = torch.arange(_MOST_SEQUENCES + 1, dtype=torch.int32, device=device)
        self._graphs: WeakSet[torch.cuda.CUDAGraph] = WeakSet()

    def launch(self, *launches: Launch) -> None:
        for launch in launches:
            launch.run()

    def _arrange(self, parts: Sequence[Tensor], gated: bool) -> Tensor:
        heights = [len(part) for part in parts]
        dtype = self.activation_type if parts[0].is_floating_point() else parts[0].dtype
        packed = torch.empty(sum(heights), parts[0].shape[1], dtype=dtype, device=self.device)
        targets = (packed[0::2], packed[1::2]) if gated else packed.split_with_sizes(heights)
        for target, part in zip(targets, parts, strict=True):
            target.copy_(part)
        return packed

    def _block_shape(self, heads: Heads) -> tuple[int, ...]:
        return (heads.key_values, 2, BLOCK_TOKENS, heads.size)

    def embed(
        self, tokens: Tensor, table: Matrix, first_token: int, out: Tensor, scale: float = 1.0
    ) -> None:
        self.launch(rowwise.embed(tokens, table, first_token, out, scale))

    def norm(
        self,
        x: Tensor,
        weights: Norm | None,
        out: Tensor,
        addend: Tensor | None = None,
        scale: float = 1.0,
    ) -> None:
        self.launch(rowwise.norm(x, weights, out, addend, scale))

    def apply_gate(self, x: Tensor, gate: Tensor, activation: Activation) -> None:
        self.launch(rowwise.apply_gate(x, gate, activation))

    def softcap(self, x: Tensor, cap: float) -> None:
        self.launch(rowwise.softcap(x, cap))

    def linear(
        self, x: Tensor, weights: Matrix, out: Tensor, activation: Activation = "none"
    ) -> None:
        self._multiply(x, weights, Epilogue("store", activation), out)

    def add_linear(self, x: Tensor, weights: Matrix, out: Tensor) -> None:
        self._multiply(x, weights, Epilogue("add"), out)

    def gated_linear(
        self, x: Tensor, weights: Matrix, out: Tensor, activation: Activation = "silu"
    ) -> None:
        self._multiply(x, weights, Epilogue("gate", activation), out)

    def _multiply(
        self,
        x: Tensor,
        weights: Matrix,
        epilogue: Epilogue,
        out: Tensor,
        routing: Routing | None = None,
    ) -> None:
        ordered, groups = (
            _in_order_of_codes(x, weights, routing),
            routing.groups if routing else None,
        )
        if weights.lora is None or self.adapters is None:
            self.launch(self._matmuls.launch(ordered, weights, epilogue, out, groups))
            return
        sums = out.new_empty(len(out), weights.lora.edges[-1], dtype=torch.float32)
        low = x.new_empty(len(out), (a := lora.first_factors(weights.lora)).outputs)
        by_adapter, tile_rows = self._group_by_adapter(weights, routing)
        self.launch(
            self._matmuls.launch(ordered, replace(weights, bias=None), _STORE, sums, groups),
            self._matmuls.launch(x, a, _STORE, low, by_adapter),
            lora.expand(low, sums, weights, by_adapter, tile_rows, epilogue, out),
        )

    def with_adapters(self, adapters: Tensor | None) -> Self:
        adapted = super().with_adapters(adapters)
        adapted._by_adapter = None
        return adapted

    def _group_by_adapter(
        self, weights: Matrix, routing: Routing | None
    ) -> tuple[ExpertGroups, int]:
        """The rows by their copy of the factors, and a tile's rows. Dense matmuls share one."""
        assert weights.lora and self.adapters is not None
        if self._by_adapter and not routing:
            return self._by_adapter
        copies = lora_copies(self.adapters, routing, weights) if routing else self.adapters
        count, stack = len(weights.lora.a), len(weights.data) if routing else 1
        tile_rows = self._matmuls.tile_for(len(copies), count).rows
        chosen = lora.as_routing(copies, weights.lora, stack)
        groups, launch = experts.group_rows(chosen, count + stack, tile_rows)
        self.launch(launch)
        if not routing:
            self._by_adapter = groups, tile_rows
        return groups, tile_rows

    def route(self, scores: Tensor, routing: Routing, router: Router = SOFTMAX_ROUTER) -> None:
        self.launch(experts.route(scores, routing, router))

    def group_by_expert(self, routing: Routing, count: int) -> Routing:
        tile = self._matmuls.tile_for(routing.experts.numel(), count)
        groups, launch = experts.group_rows(routing, count, tile.rows)
        self.launch(launch)
        return replace(routing, groups=groups)

    def expert_linear(
        self,
        x: Tensor,
        weights: Matrix,
        routing: Routing,
        out: Tensor,
        activation: Activation = "none",
        gated: bool = False,
    ) -> None:
        assert routing.groups is not None
        epilogue = Epilogue("gate" if gated else "store", activation)
        self._multiply(x, weights, epilogue, out, routing)
        if routing.is_partial:
            out.masked_fill_(routing.experts.view(-1, 1) == len(weights.data), 0)

    def sum_experts(self, results: Tensor, routing: Routing, out: Tensor, adds: bool) -> None:
        self.launch(experts.sum_experts(results, routing, out, adds))

    def pair_with_previous(self, x: Tensor, batch: Batch, state: Tensor, out: Tensor) -> None:
        self.launch(*previous.pair_with_previous(x, batch, state, out))

    def rope_and_cache(
        self,
        qkv: Tensor,
        rotations: Tensor | None,
        heads: Heads,
        batch: Batch,
        cache: Tensor,
        norm: Norm | None = None,
        query_scales: Tensor | None = None,
    ) -> None:
        self.launch(rope.rope_and_cache(qkv, rotations, heads, batch, cache, norm, query_scales))

    def plan_attention(self, heads: Heads, batch: Batch) -> Batch:
        plan, launch = self._attention.plan(heads, batch)
        self.launch(launch)
        return replace(batch, plan=plan)

    def attend(
        self,
        qkv: Tensor,
        heads: Heads,
        batch: Batch,
        cache: Tensor,
        out: Tensor,
        slopes: Tensor | None = None,
        sinks: Tensor | None = None,
    ) -> None:
        self.launch(*self._attention.launches(qkv, heads, batch, cache, out, slopes, sinks))

    def rope_and_cache_latent(
        self,
        rope_queries: Tensor,
        kv: Tensor,
        norm: Norm,
        rotations: Tensor,
        batch: Batch,
        cache: LatentCache,
    ) -> None:
        self.launch(rope.rope_and_cache_latent(rope_queries, kv, norm, rotations, batch, cache))

    def attend_latent(
        self,
        queries: Tensor,
        rope_queries: Tensor,
        heads: Heads,
        batch: Batch,
        cache: LatentCache,
        out: Tensor,
    ) -> None:
        rope_part = rope_queries, cache.rope_keys
        self.launch(
            *self._attention.launches(queries, heads, batch, cache.latents, out, rope=rope_part)
        )

    def causal_conv(
        self, x: Tensor, taps: Tensor, bias: Tensor, batch: Batch, state: Tensor, out: Tensor
    ) -> None:
        self.launch(
            linear_attention.causal_conv(x, taps, bias, self._with_starts(batch), state, out)
        )

    def linear_attention(
        self,
        qkv: Tensor,
        gates: Tensor,
        recurrence: Recurrence,
        batch: Batch,
        state: Tensor,
        out: Tensor,
    ) -> None:
        batch = self._with_starts(batch)
        self.launch(linear_attention.linear_attention(qkv, gates, recurrence, batch, state, out))

    def _with_starts(self, batch: Batch) -> Batch:
        """So that prefill and decode run the same binary."""
        is_decode = batch.starts is None
        return replace(batch, starts=self._counting[: len(batch.slots) + 1]) if is_decode else batch

    def apply_bitmask(self, logits: Tensor, rows: Tensor, masks: Tensor) -> None:
        self.launch(bitmask.apply_bitmask(logits, rows, masks))

    def penalise(
        self, logits: Tensor, slots: Tensor, positions: Tensor, table: SamplingTable
    ) -> None:
        self.launch(*penalties.penalise(logits, slots, positions, table))

    def sample(
        self, logits: Tensor, slots: Tensor, positions: Tensor, table: SamplingTable, out: Tensor
    ) -> None:
        self.launch(*sampling.sample(logits, slots, positions, table, out))

    def log_sum_exp(self, logits: Tensor, out: Tensor) -> None:
        self.launch(sampling.log_sum_exp(logits, out))

    def _capture(self, operations: Callable[[], None]) -> Callable[[], None]:
        if self.device.type != "cuda":
            return operations
        operations()  # compiling and connecting cannot happen inside a capture
        graph = torch.cuda.CUDAGraph()
        # Other threads, such as NCCL's watchdog, go on calling CUDA meanwhile.
        with torch.cuda.graph(graph, pool=self._graph_pool(), capture_error_mode="thread_local"):
            operations()
        self._graphs.add(graph)
        return graph.replay

    def _graph_pool(self) -> Any:
        """Graphs never run at once, so they share temporaries. A pool ends with its last graph."""
        return next((graph.pool() for graph in self._graphs), None)


class CublasKernels(TritonKernels):
    """The back end for `--no-exact`: cuBLAS picks a summation order by the shape of the batch.

    Quantised weights, rank-major inputs and adapters stay with Triton.
    """

    _matmuls_by = "cuBLAS and Triton (not batch-invariant)"

    def linear(
        self, x: Tensor, weights: Matrix, out: Tensor, activation: Activation = "none"
    ) -> None:
        if not self._is_plain(x, weights) or activation != "none" or weights.bias is not None:
            super().linear(x, weights, out, activation)  # cuBLAS would need a second kernel
        elif out.dtype == x.dtype and out.is_contiguous():
            torch.mm(x, weights.data.T, out=out)
        else:
            out.copy_(x @ weights.data.T)

    def add_linear(self, x: Tensor, weights: Matrix, out: Tensor) -> None:
        if not self._is_plain(x, weights):
            super().add_linear(x, weights, out)
            return
        out.addmm_(x, weights.data.T)
        if weights.bias is not None:
            out.add_(weights.bias)

    def gated_linear(
        self, x: Tensor, weights: Matrix, out: Tensor, activation: Activation = "silu"
    ) -> None:
        if not self._is_plain(x, weights) or weights.bias is not None:
            super().gated_linear(x, weights, out, activation)
        else:
            self.launch(rowwise.gate(x @ weights.data.T, out, activation))

    def _is_plain(self, x: Tensor, weights: Matrix) -> bool:
        is_adapted = weights.lora is not None and self.adapters is not None
        return not (weights.scaling or x.dim() == 3 or is_adapted)


def _in_order_of_codes(x: Tensor, weights: Matrix, routing: Routing | None) -> Tensor:
    """`x`, for weights that were quantised in an order of their own. Each expert has its own."""
    if not weights.scaling or (order := weights.scaling.order) is None:
        return x
    if routing is None:
        return _row_major(x).index_select(1, order)
    orders = order.index_select(0, routing.experts.flatten())
    return _row_major(x).repeat_interleave(len(orders) // x.shape[-2], 0).gather(1, orders.long())


def _row_major(x: Tensor) -> Tensor:
    """A copy, if `x` is rank-major, which may then have columns to spare."""
    return x.transpose(0, 1).flatten(1) if x.dim() == 3 else x
