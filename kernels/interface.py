"""What every kernel path provides.

Operations write into `out`, which may be a range of columns in a wider buffer. Outside the
reference, a row's result depends on that row alone, bit for bit: not on its neighbours, the
number of output columns or the number of threads.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from lockstep.kernels.layout import Heads

NO_TOKEN = -1
"""Drawn from a row that holds a NaN or an infinity, or in which every token is banned."""


@dataclass(frozen=True)
class Matrix:
    """Weights in the layout of the path that packed them."""

    data: Tensor
    outputs: int


@dataclass(frozen=True)
class Batch:
    """Where a step's tokens belong. The tokens of one seat are adjacent and in order."""

    seats: Tensor  # [tokens] int32
    positions: Tensor  # [tokens] int32
    block_tables: Tensor  # [seats, blocks] int32
    starts: Tensor | None = None  # [sequences + 1] int32: a hint of where each one's tokens begin


@dataclass(frozen=True)
class SamplingTable:
    """Each seat's settings and tokens. A column is float32 unless it says otherwise."""

    temperature: Tensor
    top_k: Tensor  # int32; 0 keeps every token
    top_p: Tensor
    min_p: Tensor
    noise_key: Tensor  # int64
    repetition_penalty: Tensor
    presence_penalty: Tensor
    frequency_penalty: Tensor
    prompt_length: Tensor  # int32
    history: Tensor  # [seats, positions] int32: the prompt, then the generated tokens

    @classmethod
    def allocate(cls, seats: int, positions: int, device: torch.device) -> "SamplingTable":
        def column(dtype: torch.dtype = torch.float32) -> Tensor:
            return torch.zeros(seats, dtype=dtype, device=device)

        return cls(
            temperature=column(),
            top_k=column(torch.int32),
            top_p=column(),
            min_p=column(),
            noise_key=column(torch.int64),
            repetition_penalty=column(),
            presence_penalty=column(),
            frequency_penalty=column(),
            prompt_length=column(torch.int32),
            history=torch.empty(seats, positions, dtype=torch.int32, device=device),
        )


class Kernels(ABC):
    description: str
    """Names the path in the start-up log."""

    device = torch.device("cpu")
    activation_type = torch.float32

    recorded_sizes: Sequence[int] = ()
    """The numbers of tokens for which a step is worth recording. A step is padded to the next."""

    records_pytorch = False
    """Whether a recording also takes in PyTorch's operations and collectives."""

    @abstractmethod
    def pack(self, parts: Sequence[Tensor]) -> Matrix:
        """Fuse `[outputs, inputs]` weights of one dtype, their outputs side by side."""

    @abstractmethod
    def pack_gated(self, gate: Tensor, up: Tensor) -> Matrix:
        """Fuse the two weights of `gated_linear`."""

    @abstractmethod
    def cache_block_shape(self, heads: Heads) -> tuple[int, ...]:
        """The shape of one block in one layer. A layer's cache is `[blocks, *shape]`."""

    @abstractmethod
    def embed(self, tokens: Tensor, table: Matrix, first_token: int, out: Tensor) -> None:
        """Look up a table that starts at `first_token`. A token outside it gives zeros."""

    @abstractmethod
    def rms_norm(
        self, x: Tensor, gain: Tensor, epsilon: float, out: Tensor, addend: Tensor | None = None
    ) -> None:
        """First `x += addend`, if there is one. `out` may be `addend`."""

    @abstractmethod
    def linear(self, x: Tensor, weights: Matrix, out: Tensor) -> None:
        """`out = x Wᵀ`"""

    @abstractmethod
    def add_linear(self, x: Tensor, weights: Matrix, out: Tensor) -> None:
        """`out += x Wᵀ`"""

    @abstractmethod
    def gated_linear(self, x: Tensor, weights: Matrix, out: Tensor) -> None:
        """`out = silu(x Gᵀ) * (x Uᵀ)`"""

    @abstractmethod
    def rope_and_cache(
        self, qkv: Tensor, rotations: Tensor, heads: Heads, batch: Batch, cache: Tensor
    ) -> None:
        """Rotate the queries in place, and write the rotated keys and the values to the cache.

        qkv: `[tokens, heads.qkv_width]`. rotations: `[positions, heads.size]`, cosines then sines.
        """

    @abstractmethod
    def attend(
        self,
        qkv: Tensor,
        heads: Heads,
        batch: Batch,
        cache: Tensor,
        out: Tensor,
        slopes: Tensor | None = None,
    ) -> None:
        """Causal attention of each query over its sequence's cached keys, its own included.

        slopes: `[heads.queries]` float32, ALiBi's: what a score loses for each position back.
        """

    @abstractmethod
    def penalise(
        self, logits: Tensor, seats: Tensor, positions: Tensor, table: SamplingTable
    ) -> None:
        """Apply each row's penalties in place, for its history up to and including its position."""

    @abstractmethod
    def sample(
        self, logits: Tensor, seats: Tensor, positions: Tensor, table: SamplingTable, out: Tensor
    ) -> None:
        """Draw a token for each row: temperature, then top-k, top-p and min-p.

        The noise is a function of the seat's key, the position and the token. Tokens that tie at
        a cut-off all stay. At temperature 0 the lowest id among the highest logits wins.
        """

    @abstractmethod
    def log_sum_exp(self, logits: Tensor, out: Tensor) -> None: ...

    def record(self, operations: Callable[[], None]) -> Callable[[], None]:
        """Return a quicker way to call `operations` again.

        A replay reads and writes the same tensors, with whatever they hold by then.
        Recording may run the operations, too.
        """
        return operations
