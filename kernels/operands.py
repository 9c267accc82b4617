"""What the operations take: packed weights, and a step's batch, routing and sampling table."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from lockstep.kernels.layout import RecurrentHeads
from lockstep.kernels.quantised import Scaling

NO_BLOCK = -1


NO_ADAPTER = -1
LORA_RANK_UNIT = 16  # a slot's rank is a multiple of it


@dataclass(frozen=True)
class LoRA:
    """A matrix's adapter slots, laid out alike on every back end.

    Each of the parts that the matrix fuses has its own factors. A part's sums become
    `scales * (x Wᵀ + x aᵀ b)`, before any bias. An expert's copy is `slot * experts + expert`.
    """

    a: Tensor  # [copies, parts, rank, inputs]. Past a part's own rank, zeros fill up the unit
    b: Tensor  # [copies, rank, outputs], the parts side by side; if gated, the gate and then up
    scales: Tensor  # [copies, outputs] float32: DoRA's, or ones
    ranks: Tensor  # [copies, parts] int32. At 0, nothing else of the part is read
    edges: tuple[int, ...]  # part p has the outputs from edges[p] to edges[p + 1]


@dataclass(frozen=True)
class Matrix:
    """Weights in the layout of the path that packed them."""

    data: Tensor
    outputs: int
    bias: Tensor | None = None  # [outputs] float32; if gated, the gate's and then up's
    scaling: Scaling | None = None  # if quantised, and then `data` holds the codes
    patches: Tensor | None = None  # if compact: the few weights that `data` has no room for
    lora: LoRA | None = None

    @property
    def tensors(self) -> list[Tensor]:
        """Those that grow by a dimension when experts are stacked."""
        scaling = [self.scaling.scales, self.scaling.order] if self.scaling else []
        return [tensor for tensor in (self.data, self.bias, *scaling) if tensor is not None]

    def map(self, change: Callable[[Tensor], Tensor]) -> "Matrix":
        """With each of its `tensors` changed."""
        if scaling := self.scaling:
            order = None if scaling.order is None else change(scaling.order)
            scaling = replace(scaling, scales=change(scaling.scales), order=order)
        bias = None if self.bias is None else change(self.bias)
        return replace(self, data=change(self.data), bias=bias, scaling=scaling)


@dataclass(frozen=True)
class Norm:
    """RMSNorm, or with a `shift`, LayerNorm. Both tensors are float32."""

    gain: Tensor
    epsilon: float
    shift: Tensor | None = None
    groups: int = 1  # equal parts of a row, which are normalised apart


@dataclass(frozen=True)
class Router:
    """How scores choose experts. The default is a softmax over the highest alone."""

    is_sigmoid: bool = False
    renormalises: bool = True  # whether the chosen weights are made to sum to 1
    bias: Tensor | None = None  # [experts] float32: added to the sigmoids, only to choose
    scales: Tensor | None = None  # [experts] float32: the last factor of a weight
    groups: int = 1  # of consecutive experts, ranked by the sum of their two best
    chosen_groups: int = 1


SOFTMAX_ROUTER = Router()


@dataclass(frozen=True)
class Recurrence:
    """A linear-attention layer's constants, `[heads.values]` float32 each.

    With `step = softplus(a + step_bias)`, each token does this to a head's state `S`:

        S = exp(-decay_rate * step) * S
        Mamba-2:               S += k ⊗ step * v                 out = Sᵀq + skip * v
        the gated delta rule:  S += k ⊗ sigmoid(b) * (v - Sᵀk)   out = Sᵀq

    The delta rule first makes `k` a unit vector, and `q` one of length `key_size ** -0.5`.
    """

    heads: RecurrentHeads
    decay_rate: Tensor
    step_bias: Tensor
    skip: Tensor | None  # None for the delta rule


class LatentCache(NamedTuple):
    """One layer's cache for latent attention. Each is `[blocks, *Kernels.latent_block_shape]`."""

    latents: Tensor  # each is a key's first part, and also its value
    rope_keys: Tensor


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
    is_partial: bool = False  # whether a choice may be one past the last expert, and so give zeros


def lora_copies(adapters: Tensor, routing: Routing, experts: Matrix) -> Tensor:
    """For each choice, its copy in the experts' `LoRA`. It is negative if there is no adapter."""
    count = len(experts.data)
    return (adapters[:, None] * count + routing.experts.clamp(max=count - 1)).flatten()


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
    # [tokens] int32 each, for recurrent state: the block that a sequence's first token here goes on
    # from, unless it is at position 0, and the block that takes the state after each, or NO_BLOCK.
    # No sequence writes a block that another reads.
    state_sources: Tensor | None = None
    state_targets: Tensor | None = None
    # [tokens] int32, for attention that looks ahead: the last position that each token sees. It
    # never falls within a sequence, and its key is in the cache. The default is the token's own.
    last_keys: Tensor | None = None
    rope_positions: Tensor | None = None  # [tokens] int32: rows of rotations, if not `positions`
    adapters: Tensor | None = None  # [tokens] int32: adapter slots, or NO_ADAPTER

    def of_rows(self, rows: Tensor) -> "Batch":
        """Some of its tokens, each standing alone."""
        own = {name: getattr(self, name) for name in ("last_keys", "rope_positions", "adapters")}
        alone = Batch(self.slots[rows], self.positions[rows], self.block_tables)
        return replace(alone, **{name: it[rows] for name, it in own.items() if it is not None})

    @property
    def rotation_rows(self) -> Tensor:
        return self.positions if self.rope_positions is None else self.rope_positions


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
