from torch import Tensor

from lockstep.kernels.layout import Heads
from lockstep.kernels.operands import (
    Batch,
    LatentCache,
    Matrix,
    Norm,
    Recurrence,
    Router,
    SamplingTable,
)

COMPACT_BLOCK_INPUTS: int
PANEL_COLUMNS: int
SOURCE_DIGEST: str

def compact_panel_bytes(blocks: int, /) -> int: ...
def instruction_sets() -> list[str]: ...

class Exchange:
    def __init__(self, descriptor: int, rank: int, size: int, timeout_s: float, /) -> None: ...

class Program:
    def run(self) -> None: ...
    def embed(
        self, tokens: Tensor, table: Matrix, first_token: int, scale: float, out: Tensor, /
    ) -> None: ...
    def norm(
        self, x: Tensor, weights: Norm | None, out: Tensor, addend: Tensor | None, scale: float, /
    ) -> None: ...
    def apply_gate(self, x: Tensor, gate: Tensor, activation: str, /) -> None: ...
    def softcap(self, x: Tensor, cap: float, /) -> None: ...
    def linear(
        self,
        x: Tensor,
        weights: Matrix,
        mode: str,
        activation: str,
        out: Tensor,
        adapters: Tensor | None,
        /,
    ) -> None: ...
    def route(
        self, scores: Tensor, router: Router, experts: Tensor, weights: Tensor, /
    ) -> None: ...
    def keep_experts(self, experts: Tensor, first: int, count: int, /) -> None: ...
    def expert_linear(
        self,
        x: Tensor,
        weights: Matrix,
        count: int,
        experts: Tensor,
        mode: str,
        activation: str,
        out: Tensor,
        adapters: Tensor | None,
        /,
    ) -> None: ...
    def sum_experts(self, results: Tensor, weights: Tensor, adds: bool, out: Tensor, /) -> None: ...
    def pair_with_previous(
        self, x: Tensor, batch: Batch, state: Tensor, out: Tensor, /
    ) -> None: ...
    def rope_and_cache(
        self,
        qkv: Tensor,
        rotations: Tensor | None,
        heads: Heads,
        batch: Batch,
        cache: Tensor,
        norm: Norm | None,
        query_scales: Tensor | None,
        /,
    ) -> None: ...
    def attend(
        self,
        qkv: Tensor,
        heads: Heads,
        batch: Batch,
        cache: Tensor,
        out: Tensor,
        slopes: Tensor | None,
        sinks: Tensor | None,
        /,
    ) -> None: ...
    def rope_and_cache_latent(
        self,
        rope_queries: Tensor,
        kv: Tensor,
        norm: Norm,
        rotations: Tensor,
        batch: Batch,
        cache: LatentCache,
        /,
    ) -> None: ...
    def attend_latent(
        self,
        queries: Tensor,
        rope_queries: Tensor,
        heads: Heads,
        batch: Batch,
        cache: LatentCache,
        out: Tensor,
        /,
    ) -> None: ...
    def causal_conv(
        self, x: Tensor, taps: Tensor, bias: Tensor, batch: Batch, state: Tensor, out: Tensor, /
    ) -> None: ...
    def linear_attention(
        self,
        qkv: Tensor,
        gates: Tensor,
        recurrence: Recurrence,
        batch: Batch,
        state: Tensor,
        out: Tensor,
        /,
    ) -> None: ...
    def apply_bitmask(self, logits: Tensor, rows: Tensor, masks: Tensor, /) -> None: ...
    def penalise(
        self, logits: Tensor, slots: Tensor, positions: Tensor, table: SamplingTable, /
    ) -> None: ...
    def sample(
        self, logits: Tensor, slots: Tensor, positions: Tensor, table: SamplingTable, out: Tensor, /
    ) -> None: ...
    def cut_off(
        self, logits: Tensor, slots: Tensor, table: SamplingTable, out: Tensor, /
    ) -> None: ...
    def log_sum_exp(self, logits: Tensor, out: Tensor, /) -> None: ...
    def all_gather(
        self, exchange: Exchange, buffer: Tensor, edges: list[int], receives: bool, /
    ) -> None: ...
    def all_reduce(self, exchange: Exchange, buffer: Tensor, /) -> None: ...

class Processor:
    def __init__(self, instruction_set: str, threads: int, rounds_inputs: bool, /) -> None: ...
    def program(self) -> Program: ...
    def round_weights(
        self, weights: Tensor, encoding: str, codes: Tensor, scales: Tensor, /
    ) -> None: ...
    def multiply_at_peak(self, factors: str, /) -> int: ...
    def read_at_peak(self, rows: Tensor, streams: int, /) -> int: ...
    def pack(self, weights: Tensor, columns: Tensor, packed: Tensor, /) -> None: ...
    def compact(self, packed: Tensor, out: Tensor, /) -> bytearray | None: ...
