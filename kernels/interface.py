"""What every kernel path provides.

Operations write into `out`, which may be a range of columns in a wider buffer. Outside the
reference, a row's result depends on that row alone, bit for bit: not on its neighbours, the
number of output columns or the number of threads.

A matrix is `[rows, columns]`, unless it is rank-major: `[ranks, rows, share]`, with column `c` in
the part of rank `c // share`. That is how an all-gather leaves it. The last parts may have columns
to spare, which hold anything.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from lockstep.kernels.layout import SCALE_BYTES, Activation, Heads, Scheme
from lockstep.kernels.quantised import Quantised, Scaling

NO_TOKEN = -1
"""Drawn from a row that holds a NaN or an infinity, or in which every token is banned."""


class UnlikeExpertsError(ValueError):
    pass


@dataclass(frozen=True)
class Matrix:
    """Weights in the layout of the path that packed them."""

    data: Tensor
    outputs: int
    bias: Tensor | None = None  # [outputs] float32; gated matrices and experts have none
    scaling: Scaling | None = None  # if quantised, and then `data` holds the codes
    patches: Tensor | None = None  # if compact: the few weights that `data` has no room for

    @property
    def tensors(self) -> list[Tensor]:
        """Those that grow by a dimension when experts are stacked."""
        scaling = [self.scaling.scales, self.scaling.order] if self.scaling else []
        return [tensor for tensor in (self.data, *scaling) if tensor is not None]

    def map(self, change: Callable[[Tensor], Tensor]) -> "Matrix":
        """With each of its `tensors` changed."""
        if scaling := self.scaling:
            order = None if scaling.order is None else change(scaling.order)
            scaling = replace(scaling, scales=change(scaling.scales), order=order)
        return replace(self, data=change(self.data), scaling=scaling)


@dataclass(frozen=True)
class Norm:
    """RMSNorm, or with a `shift`, LayerNorm. Both tensors are float32."""

    gain: Tensor
    epsilon: float
    shift: Tensor | None = None


class ExpertGroups(NamedTuple):
    """The rows of a `Routing`, sorted by expert. All three are int32."""

    rows: Tensor  # [tokens * choices]
    row_offsets: Tensor  # [experts + 1]: where each expert's rows begin
    tile_offsets: Tensor  # [experts + 1]: the same, counted in a matmul's tiles


@dataclass(frozen=True)
class Routing:
    """Each token's experts, in order. Choice `j` of token `t` is row `t * choices + j`."""

    experts: Tensor  # [tokens, choices] int32
    weights: Tensor  # [tokens, choices] float32
    groups: ExpertGroups | None = None  # from `Kernels.group_by_expert`


class AttentionPlan(NamedTuple):
    """How a GPU divides a step's attention. Each is `[sequences + 1]` int32: prefix sums from 0."""

    starts: Tensor  # of tokens
    split_items: Tensor  # of the pairs of a tile of queries and a span of keys, where split
    split_tokens: Tensor
    entries: Tensor  # of the workspace, one for each split token and span
    prefill_tiles: Tensor  # of the tiles of queries, where not split


@dataclass(frozen=True)
class Batch:
    """Where a step's tokens belong. The tokens of one slot are adjacent and in order."""

    slots: Tensor  # [tokens] int32
    positions: Tensor  # [tokens] int32
    block_tables: Tensor  # [slots, blocks] int32
    # [sequences + 1] int32: where each one's tokens begin. A sequence may be empty, and the tokens
    # past the last are padding, which need not be attended. Without it, each token stands alone.
    starts: Tensor | None = None
    plan: AttentionPlan | None = None  # from `Kernels.plan_attention`


@dataclass(frozen=True)
class SamplingTable:
    """Each slot's settings and tokens. A column is float32 unless it says otherwise."""

    temperature: Tensor
    top_k: Tensor  # int32; 0 keeps every token
    top_p: Tensor
    min_p: Tensor
    noise_key: Tensor  # int64
    repetition_penalty: Tensor
    presence_penalty: Tensor
    frequency_penalty: Tensor
    prompt_length: Tensor  # int32
    history: Tensor  # [slots, positions] int32: the prompt, then the generated tokens

    @classmethod
    def allocate(cls, slots: int, positions: int, device: torch.device) -> "SamplingTable":
        def column(dtype: torch.dtype = torch.float32) -> Tensor:
            return torch.zeros(slots, dtype=dtype, device=device)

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
            history=torch.empty(slots, positions, dtype=torch.int32, device=device),
        )


class Kernels(ABC):
    description: str
    """Names the path in the start-up log."""

    device = torch.device("cpu")
    activation_type = torch.float32

    capture_sizes: Sequence[int] = ()
    """The numbers of tokens for which a step is worth capturing. A step is padded to the next."""

    mixed_capture_sizes: Sequence[int] = ()
    """The same, for a step with `Batch.starts`. With none, the other captures serve it too."""

    captures_pytorch = False
    """Whether a capture also takes in PyTorch's operations and collectives."""

    reads_rank_major = False
    """Whether `embed`'s `out` may be rank-major, and the `x` of `norm`, `add_linear` and
    `expert_linear`."""

    def empty(self, *shape: int, dtype: torch.dtype) -> Tensor:
        """Room for something that every step reads."""
        return torch.empty(shape, dtype=dtype, device=self.device)

    def pack(self, parts: Sequence[Tensor | Quantised]) -> Matrix:
        """Fuse `[outputs, inputs]` weights, their outputs side by side.

        They have one dtype, or else one scheme and one order of inputs.
        """
        return self._pack(parts, sum(map(len, parts)), gated=False)

    def pack_gated(self, gate: Tensor | Quantised, up: Tensor | Quantised) -> Matrix:
        """Fuse the two weights of `gated_linear`."""
        return self._pack([gate, up], len(gate), gated=True)

    def pack_experts(self, experts: Iterable[Matrix], count: int) -> Matrix:
        """Stack packed matrices of one kind, holding no more than one of them twice."""
        stacked = None
        for index, expert in enumerate(experts):
            stacked = stacked or expert.map(
                lambda one: self.empty(count, *one.shape, dtype=one.dtype)
            )
            if len(expert.tensors) != len(stacked.tensors):
                raise UnlikeExpertsError("the experts are not all quantised alike")
            for stack, tensor in zip(stacked.tensors, expert.tensors, strict=True):
                stack[index] = tensor
        assert stacked is not None
        return stacked

    def compact(self, matrix: Matrix) -> Matrix:
        """The same weights in fewer bytes, if this path has a way. Experts are stacked first."""
        return matrix

    def _pack(self, parts: Sequence[Tensor | Quantised], outputs: int, gated: bool) -> Matrix:
        if plain := [part for part in parts if isinstance(part, Tensor)]:
            assert len(plain) == len(parts)
            return Matrix(self._arrange(plain, gated), outputs)
        quantised = [part for part in parts if isinstance(part, Quantised)]
        scaling = quantised[0].scaling
        codes = [self._as_words(part.codes, scaling.scheme) for part in quantised]
        scaling = replace(
            scaling,
            scales=self._arrange([part.scaling.scales for part in quantised], gated),
            order=None if scaling.order is None else scaling.order.to(self.device),
        )
        return Matrix(self._arrange(codes, gated), outputs, scaling=scaling)

    def _as_words(self, codes: Tensor, scheme: Scheme) -> Tensor:
        """A row's bytes of codes, in the units that this path keeps together."""
        return codes

    @abstractmethod
    def _arrange(self, parts: Sequence[Tensor], gated: bool) -> Tensor:
        """Lay out matrices with a row for each output: weights, or else codes or their scales."""

    def cache_block_shape(self, heads: Heads, dtype: torch.dtype | None = None) -> tuple[int, ...]:
        """The shape of one block in one layer. A layer's cache is `[blocks, *shape]`.

        An int8 cache also keeps a scale for each key and value, that takes 127 to its peak.
        """
        *rows, width = self._block_shape(heads)
        return (*rows, width + SCALE_BYTES * (dtype == torch.int8))

    @abstractmethod
    def _block_shape(self, heads: Heads) -> tuple[int, ...]:
        """Its last size is that of one key or value."""

    @abstractmethod
    def embed(
        self, tokens: Tensor, table: Matrix, first_token: int, out: Tensor, scale: float = 1.0
    ) -> None:
        """Look up a table that starts at `first_token`. A token outside it gives zeros."""

    @abstractmethod
    def norm(self, x: Tensor, weights: Norm, out: Tensor, addend: Tensor | None = None) -> None:
        """First `x += addend`, if there is one. `out` may be `addend`."""

    @abstractmethod
    def linear(
        self, x: Tensor, weights: Matrix, out: Tensor, activation: Activation = "none"
    ) -> None:
        """`out = activation(x Wᵀ + b)`"""

    @abstractmethod
    def add_linear(self, x: Tensor, weights: Matrix, out: Tensor) -> None:
        """`out += x Wᵀ + b`"""

    @abstractmethod
    def gated_linear(
        self, x: Tensor, weights: Matrix, out: Tensor, activation: Activation = "silu"
    ) -> None:
        """`out = activation(x Gᵀ) * (x Uᵀ)`"""

    @abstractmethod
    def route(self, scores: Tensor, routing: Routing) -> None:
        """Choose each token's highest float32 scores, weighted by a softmax over those alone."""

    def group_by_expert(self, routing: Routing, count: int) -> Routing:
        """What `expert_linear` takes: `routing`, with whatever its calls in one layer can share."""
        return routing

    @abstractmethod
    def expert_linear(
        self, x: Tensor, weights: Matrix, routing: Routing, out: Tensor, gate: Activation | None
    ) -> None:
        """A matmul for each choice, with its expert. If gated, `x` has a row for each token."""

    @abstractmethod
    def add_experts(self, results: Tensor, routing: Routing, out: Tensor) -> None:
        """Add each token's weighted results to its row of `out`, in order."""

    @abstractmethod
    def pair_with_previous(self, x: Tensor, batch: Batch, state: Tensor, out: Tensor) -> None:
        """`out[t]` is the row of the token before `t`, or zeros at position 0, and then `x[t]`.

        state: `[blocks, 2 * width]`, each cache block's sixteenth row and its latest. It is all
        that a sequence needs to go on from the end of a chunk or of a shared prefix.
        """

    @abstractmethod
    def rope_and_cache(
        self,
        qkv: Tensor,
        rotations: Tensor,
        heads: Heads,
        batch: Batch,
        cache: Tensor,
        norm: Norm | None = None,
    ) -> None:
        """Rotate the queries in place, and write the rotated keys and the values to the cache.

        qkv: `[tokens, heads.qkv_width]`. rotations: `[positions, heads.size]`, cosines then sines.
        norm: applied to each head first. Its gain is the queries' and then the keys'.
        """

    def plan_attention(self, heads: Heads, batch: Batch) -> Batch:
        """What `attend` takes: `batch`, with whatever its calls in one step can share."""
        return batch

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
    def apply_bitmask(self, logits: Tensor, rows: Tensor, masks: Tensor) -> None:
        """In row `rows[i]`, ban each token `t` for which bit `t % 32` of `masks[i, t // 32]` is 0.

        Both are int32.
        """

    @abstractmethod
    def penalise(
        self, logits: Tensor, slots: Tensor, positions: Tensor, table: SamplingTable
    ) -> None:
        """Apply each row's penalties in place, for its history up to and including its position."""

    @abstractmethod
    def sample(
        self, logits: Tensor, slots: Tensor, positions: Tensor, table: SamplingTable, out: Tensor
    ) -> None:
        """Draw a token for each row: temperature, then top-k, top-p and min-p.

        The noise is a function of the slot's key, the position and the token. Tokens that tie at
        a cut-off all stay. At temperature 0 the lowest id among the highest logits wins.
        """

    @abstractmethod
    def log_sum_exp(self, logits: Tensor, out: Tensor) -> None: ...

    def capture(self, operations: Callable[[], None]) -> Callable[[], None]:
        """Return a quicker way to call `operations` again.

        A replay reads and writes the same tensors, with whatever they hold by then.
        Capturing may run the operations, too.
        """
        return operations
