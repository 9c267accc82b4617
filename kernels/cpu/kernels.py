"""Hands operations to the C++ module, one at a time or as a captured program."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

import torch
from torch import Tensor

from lockstep.kernels.cpu._native import (
    COMPACT_BLOCK_INPUTS,
    PANEL_COLUMNS,
    Exchange,
    Processor,
    Program,
    compact_panel_bytes,
    instruction_sets,
)
from lockstep.kernels.cpu.huge_pages import HugePages
from lockstep.kernels.interface import Kernels
from lockstep.kernels.layout import BLOCK_TOKENS, Activation, Heads, Scheme
from lockstep.kernels.operands import (
    SOFTMAX_ROUTER,
    Batch,
    LatentCache,
    Matrix,
    Norm,
    Recurrence,
    Router,
    Routing,
    SamplingTable,
)
from lockstep.kernels.quantised import Quantised, Scaling

_WEIGHTS_WIDENED_AT_ONCE = 2**19
_HALF_PANEL = PANEL_COLUMNS // 2
_WIDEST_REGISTER_FLOATS = 16
_FLOATS_AS_WIDE = {torch.int16: torch.float16, torch.int32: torch.float32}


class CpuKernels(Kernels):
    """The C++ back end. For one calling thread at a time."""

    capture_sizes = range(1, 65)  # every size, since padding costs a CPU as much as real rows

    def __init__(
        self, threads: int, instruction_set: str | None = None, rounds_inputs: bool = False
    ) -> None:
        """With `rounds_inputs`, whatever multiplies bfloat16 weights or cache is rounded to it."""
        instruction_set = instruction_set or instruction_sets()[0]
        self.description = f"C++ {instruction_set}, {threads} thread{'s' * (threads > 1)}"
        self._processor = Processor(instruction_set, threads, rounds_inputs)
        self._capturing: Program | None = None
        self._memory = HugePages()

    def empty(self, *shape: int, dtype: torch.dtype) -> Tensor:
        return self._memory.empty(*shape, dtype=dtype)

    def quantise(self, weights: Tensor, scheme: Scheme) -> Quantised:
        if not scheme.is_rotated:
            return super().quantise(weights, scheme)
        outputs, inputs = weights.shape
        codes = torch.empty(outputs, scheme.code_bytes(inputs), dtype=torch.uint8)
        scales = torch.empty(outputs, scheme.scale_words(inputs), dtype=torch.int32)
        for start in range(0, outputs, height := max(1, _WEIGHTS_WIDENED_AT_ONCE // inputs)):
            rows = slice(start, start + height)
            wide = weights[rows].float().contiguous()
            self._processor.round_weights(wide, scheme.encoding, codes[rows], scales[rows])
        return Quantised(codes, Scaling(scheme, inputs, scales))

    def compact(self, matrix: Matrix) -> Matrix:
        plain = matrix.data
        if not _may_be_compacted(plain.shape, plain.dtype):
            return matrix
        panel_bytes = compact_panel_bytes(plain.shape[-2] // COMPACT_BLOCK_INPUTS)
        data = self.empty(*plain.shape[:-2], panel_bytes, dtype=torch.int8)
        if not (patches := self._processor.compact(plain.flatten(0, -3), data.flatten(0, -2))):
            return matrix
        return replace(matrix, data=data, patches=torch.frombuffer(patches, dtype=torch.int32))

    def _as_words(self, codes: Tensor, scheme: Scheme) -> Tensor:
        return codes.view(torch.int16 if scheme.encoding == "fp8" else torch.int32)

    def _arrange(self, parts: Sequence[Tensor], gated: bool) -> Tensor:
        heights = [len(part) for part in parts]
        if not gated:
            columns = torch.arange(sum(heights)).split_with_sizes(heights)
            return self._scatter(parts, columns, -(-sum(heights) // PANEL_COLUMNS))
        rows = torch.arange(heights[0])
        gates = rows // _HALF_PANEL * PANEL_COLUMNS + rows % _HALF_PANEL
        return self._scatter(parts, [gates, gates + _HALF_PANEL], -(-len(rows) // _HALF_PANEL))

    def _scatter(self, parts: Sequence[Tensor], columns: Sequence[Tensor], panels: int) -> Tensor:
        shape, dtype = (panels, parts[0].shape[1], PANEL_COLUMNS), parts[0].dtype
        if _may_be_compacted(shape, dtype):  # and then freed, which would break up huge pages
            packed = self._memory.apart(*shape, dtype=dtype)
        else:
            packed = self.empty(*shape, dtype=dtype)
        packed[-1:] = 0  # the only panel that can have unused columns
        moved_as = _FLOATS_AS_WIDE.get(packed.dtype, packed.dtype)
        for part, part_columns in zip(parts, columns, strict=True):
            self._processor.pack(part.view(moved_as), part_columns, packed.view(moved_as))
        return packed

    def _block_shape(self, heads: Heads) -> tuple[int, ...]:
        return (heads.key_values, 2, BLOCK_TOKENS, _padded(heads.size))

    def latent_block_shape(self, width: int, dtype: torch.dtype) -> tuple[int, ...]:
        return super().latent_block_shape(_padded(width), dtype)

    def embed(
        self, tokens: Tensor, table: Matrix, first_token: int, out: Tensor, scale: float = 1.0
    ) -> None:
        with self._program() as program:
            program.embed(tokens, table, first_token, scale, out)

    def norm(
        self,
        x: Tensor,
        weights: Norm | None,
        out: Tensor,
        addend: Tensor | None = None,
        scale: float = 1.0,
    ) -> None:
        with self._program() as program:
            program.norm(x, weights, out, addend, scale)

    def apply_gate(self, x: Tensor, gate: Tensor, activation: Activation) -> None:
        with self._program() as program:
            program.apply_gate(x, gate, activation)

    def softcap(self, x: Tensor, cap: float) -> None:
        with self._program() as program:
            program.softcap(x, cap)

    def linear(
        self, x: Tensor, weights: Matrix, out: Tensor, activation: Activation = "none"
    ) -> None:
        with self._program() as program:
            program.linear(x, weights, "store", activation, out, self.adapters)

    def add_linear(self, x: Tensor, weights: Matrix, out: Tensor) -> None:
        with self._program() as program:
            program.linear(x, weights, "add", "none", out, self.adapters)

    def gated_linear(
        self, x: Tensor, weights: Matrix, out: Tensor, activation: Activation = "silu"
    ) -> None:
        with self._program() as program:
            program.linear(x, weights, "gate", activation, out, self.adapters)

    def route(self, scores: Tensor, routing: Routing, router: Router = SOFTMAX_ROUTER) -> None:
        with self._program() as program:
            program.route(scores, router, routing.experts, routing.weights)

    def keep_experts(self, routing: Routing, kept: range) -> Routing:
        with self._program() as program:
            program.keep_experts(routing.experts, kept.start, len(kept))
        return replace(routing, is_partial=True)

    def expert_linear(
        self,
        x: Tensor,
        weights: Matrix,
        routing: Routing,
        out: Tensor,
        activation: Activation = "none",
        gated: bool = False,
    ) -> None:
        joined, mode = weights.map(lambda stack: stack.flatten(0, 1)), "gate" if gated else "store"
        with self._program() as program:
            program.expert_linear(
                x, joined, len(weights.data), routing.experts, mode, activation, out, self.adapters
            )

    def sum_experts(self, results: Tensor, routing: Routing, out: Tensor, adds: bool) -> None:
        with self._program() as program:
            program.sum_experts(results, routing.weights, adds, out)

    def pair_with_previous(self, x: Tensor, batch: Batch, state: Tensor, out: Tensor) -> None:
        with self._program() as program:
            program.pair_with_previous(x, batch, state, out)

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
        with self._program() as program:
            program.rope_and_cache(qkv, rotations, heads, batch, cache, norm, query_scales)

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
        with self._program() as program:
            program.attend(qkv, heads, batch, cache, out, slopes, sinks)

    def rope_and_cache_latent(
        self,
        rope_queries: Tensor,
        kv: Tensor,
        norm: Norm,
        rotations: Tensor,
        batch: Batch,
        cache: LatentCache,
    ) -> None:
        with self._program() as program:
            program.rope_and_cache_latent(rope_queries, kv, norm, rotations, batch, cache)

    def attend_latent(
        self,
        queries: Tensor,
        rope_queries: Tensor,
        heads: Heads,
        batch: Batch,
        cache: LatentCache,
        out: Tensor,
    ) -> None:
        with self._program() as program:
            program.attend_latent(queries, rope_queries, heads, batch, cache, out)

    def causal_conv(
        self, x: Tensor, taps: Tensor, bias: Tensor, batch: Batch, state: Tensor, out: Tensor
    ) -> None:
        with self._program() as program:
            program.causal_conv(x, taps, bias, batch, state, out)

    def linear_attention(
        self,
        qkv: Tensor,
        gates: Tensor,
        recurrence: Recurrence,
        batch: Batch,
        state: Tensor,
        out: Tensor,
    ) -> None:
        with self._program() as program:
            program.linear_attention(qkv, gates, recurrence, batch, state, out)

    def apply_bitmask(self, logits: Tensor, rows: Tensor, masks: Tensor) -> None:
        with self._program() as program:
            program.apply_bitmask(logits, rows, masks)

    def penalise(
        self, logits: Tensor, slots: Tensor, positions: Tensor, table: SamplingTable
    ) -> None:
        with self._program() as program:
            program.penalise(logits, slots, positions, table)

    def sample(
        self, logits: Tensor, slots: Tensor, positions: Tensor, table: SamplingTable, out: Tensor
    ) -> None:
        with self._program() as program:
            program.sample(logits, slots, positions, table, out)

    def cut_off(self, logits: Tensor, slots: Tensor, table: SamplingTable, out: Tensor) -> None:
        with self._program() as program:
            program.cut_off(logits, slots, table, out)

    def log_sum_exp(self, logits: Tensor, out: Tensor) -> None:
        with self._program() as program:
            program.log_sum_exp(logits, out)

    def all_gather(
        self, exchange: Exchange, buffer: Tensor, edges: list[int], receives: bool = True
    ) -> None:
        """Give each rank that `receives` the columns `edges[r]:edges[r + 1]` of each rank `r`."""
        with self._program() as program:
            program.all_gather(exchange, buffer, edges, receives)

    def all_reduce(self, exchange: Exchange, buffer: Tensor) -> None:
        with self._program() as program:
            program.all_reduce(exchange, buffer)

    def _capture(self, operations: Callable[[], None]) -> Callable[[], None]:
        self._capturing = program = self._processor.program()
        try:
            operations()
        finally:
            self._capturing = None
        return program.run

    @contextmanager
    def _program(self) -> Iterator[Program]:
        """The program being captured, or else one that runs at once."""
        program = self._capturing or self._processor.program()
        yield program
        if program is not self._capturing:
            program.run()


def _padded(size: int) -> int:
    return size + -size % _WIDEST_REGISTER_FLOATS


def _may_be_compacted(shape: Sequence[int], dtype: torch.dtype) -> bool:
    return dtype == torch.bfloat16 and all(shape) and shape[-2] % COMPACT_BLOCK_INPUTS == 0
