from torch import Tensor

from lockstep.kernels.layout import Heads
from lockstep.kernels.operands import Batch, Matrix, Norm, SamplingTable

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
    def norm(self, x: Tensor, weights: Norm, out: Tensor, addend: Tensor | None, /) -> None: ...
    def linear(
        self, x: Tensor, weights: Matrix, mode: str, activation: str, out: Tensor, /
    ) -> None: ...
    def route(self, scores: Tensor, experts: Tensor, weights: Tensor, /) -> None: ...
    def expert_linear(
        self,
        x: Tensor,
        weights: Matrix,
        count: int,
        experts: Tensor,
        mode: str,
        activation: str,
        out: Tensor,
        /,
    ) -> None: ...
    def add_experts(self, results: Tensor, weights: Tensor, out: Tensor, /) -> None: ...
    def pair_with_previous(
        self, x: Tensor, batch: Batch, state: Tensor, out: Tensor, /
    ) -> None: ...
    def rope_and_cache(
        self,
        qkv: Tensor,
        rotations: Tensor,
        heads: Heads,
        batch: Batch,
        cache: Tensor,
        norm: Norm | None,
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
        /,
    ) -> None: ...
    def apply_bitmask(self, logits: Tensor, rows: Tensor, masks: Tensor, /) -> None: ...
    def penalise(
        self, logits: Tensor, slots: Tensor, positions: Tensor, table: SamplingTable, /
    ) -> None: ...
    def sample(
        self, logits: Tensor, slots: Tensor, positions: Tensor, table: SamplingTable, out: Tensor, /
    ) -> None: ...
    def log_sum_exp(self, logits: Tensor, out: Tensor, /) -> None: ...
    def all_gather(
        self, exchange: Exchange, buffer: Tensor, edges: list[int], receives: bool, /
    ) -> None: ...
    def all_reduce(self, exchange: Exchange, buffer: Tensor, /) -> None: ...

class Processor:
    def __init__(self, instruction_set: str, threads: int, rounds_inputs: bool, /) -> None: ...
    def program(self) -> Program: ...
    def pack(self, weights: Tensor, columns: Tensor, packed: Tensor, /) -> None: ...
    def compact(self, packed: Tensor, out: Tensor, /) -> bytearray | None: ...
