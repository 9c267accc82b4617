"""The operations of a step, which every back end provides.

An operation that reads packed weights or the cache is abstract, since each back end has its own
layout. Any other is defined here in PyTorch, and a back end overrides it only to be faster.

Operations write into `out`, which may be a range of columns in a wider buffer. Outside
`ReferenceKernels`, a row's result depends on that row alone, bit for bit: not on its neighbours,
the number of output columns or the number of threads.

A matrix is `[rows, columns]`, unless it is rank-major: `[ranks, rows, share]`, with column `c` in
the part of rank `c // share`. That is how an all-gather leaves it. The last parts may have columns
to spare, which hold anything.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from copy import copy
from dataclasses import replace
from functools import reduce
from typing import Self

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import gelu, layer_norm, rms_norm, silu

from lockstep.kernels.fallback import NotCapturableError, fallback
from lockstep.kernels.layout import BLOCK_TOKENS, SCALE_BYTES, Activation, Heads, Scheme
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
from lockstep.kernels.quantised import Quantised
from lockstep.kernels.rounding import round_to_nearest

NO_TOKEN = -1
"""Drawn from a row that holds a NaN or an infinity, or in which every token is banned."""

FP8_CACHE = torch.uint8
"""The type of a cache of E4M3 numbers, which some GPUs can hold only as bytes."""

ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    "none": lambda x: x,
    "silu": silu,
    "gelu": gelu,
    "gelu_tanh": lambda x: gelu(x, approximate="tanh"),
    "relu2": lambda x: x.relu().square(),
    "sigmoid": torch.sigmoid,
    "swigluoai": lambda x: x.clamp(max=7) * torch.sigmoid(1.702 * x.clamp(max=7)),
}


class UnlikeExpertsError(ValueError):
    pass


class Kernels(ABC):
    """A back end: the operations, and the layout of the weights and the cache that they read."""

    description: str
    """Names the path in the start-up log."""

    device = torch.device("cpu")
    activation_type = torch.float32
    is_batch_invariant = True
    is_capturing = False

    capture_sizes: Sequence[int] = ()
    """The numbers of tokens for which a step is worth capturing. A step is padded to the next."""

    mixed_capture_sizes: Sequence[int] = ()
    """The same, for a step with `Batch.starts`. With none, the other captures serve it too."""

    captures_pytorch = False
    """Whether a capture also takes in PyTorch's operations and collectives."""

    reads_rank_major = False
    """Whether `embed`'s `out` may be rank-major, and the `x` of `norm` and of the matmuls but
    `gated_linear`."""

    adapters: Tensor | None = None
    """Each token's adapter slot. Without them, a matmul passes over its matrix's `lora`."""

    def with_adapters(self, adapters: Tensor | None) -> Self:
        """This back end for one pass. Inside a capture, call it from the captured operations."""
        if adapters is None:
            return self
        adapted = copy(self)
        adapted.adapters = adapters
        return adapted

    def empty(self, *shape: int, dtype: torch.dtype) -> Tensor:
        """Room for something that every step reads."""
        return torch.empty(shape, dtype=dtype, device=self.device)

    def quantise(self, weights: Tensor, scheme: Scheme) -> Quantised:
        """Round `[outputs, inputs]`. A row's codes depend on that row alone."""
        return round_to_nearest(weights, scheme, self.device)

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

    cache_head_axis = 0
    """Which of a block's axes runs over its KV heads."""

    def cache_block_shape(self, heads: Heads, dtype: torch.dtype | None = None) -> tuple[int, ...]:
        """The shape of one block in one layer. A layer's cache is `[blocks, *shape]`.

        An 8-bit cache also keeps a scale for each key and value, that takes the largest code to
        its peak.
        """
        *rows, width = self._block_shape(heads)
        return (*rows, width + _scale_bytes(dtype))

    def latent_block_shape(self, width: int, dtype: torch.dtype) -> tuple[int, ...]:
        """The same, for either part of a `LatentCache`."""
        return BLOCK_TOKENS, width + _scale_bytes(dtype)

    @abstractmethod
    def _block_shape(self, heads: Heads) -> tuple[int, ...]:
        """Its last size is that of one key or value."""

    @abstractmethod
    def embed(
        self, tokens: Tensor, table: Matrix, first_token: int, out: Tensor, scale: float = 1.0
    ) -> None:
        """Look up a table that starts at `first_token`. A token outside it gives zeros."""

    @fallback("x", "addend", "out")
    def norm(
        self,
        x: Tensor,
        weights: Norm | None,
        out: Tensor,
        addend: Tensor | None = None,
        scale: float = 1.0,
    ) -> None:
        """Normalise `x`, or with no weights, copy it.

        First `x = (x + addend) * scale`, if there is an addend. `out` may be `addend`.
        """
        if addend is not None:
            x.add_(addend).mul_(scale)
        out.copy_(normed(x, weights) if weights else x)

    @fallback("x", "gate")
    def apply_gate(self, x: Tensor, gate: Tensor, activation: Activation) -> None:
        """`x *= activation(gate)`. The gate has a column for each of `x`'s, or one for all."""
        x.mul_(ACTIVATIONS[activation](gate.float()))

    @fallback("x")
    def softcap(self, x: Tensor, cap: float) -> None:
        x.copy_(cap * torch.tanh(x / cap))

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
        """`out = activation(x Gᵀ + g) * (x Uᵀ + u)`"""

    @fallback()
    def route(self, scores: Tensor, routing: Routing, router: Router = SOFTMAX_ROUTER) -> None:
        """Choose each token's experts by their float32 scores. The lowest index wins a tie."""
        for token, row in enumerate(scores):
            chosen, weights = _route(row.clone(), routing.experts.shape[1], router)
            routing.experts[token], routing.weights[token] = chosen, weights

    def keep_experts(self, routing: Routing, kept: range) -> Routing:
        """Number the choices from the first `kept` expert, in place. Others become `len(kept)`."""
        chosen = routing.experts.sub_(kept.start)
        chosen.masked_fill_((chosen < 0) | (chosen > len(kept)), len(kept))
        return replace(routing, is_partial=True)

    def group_by_expert(self, routing: Routing, count: int) -> Routing:
        """What `expert_linear` takes: `routing`, with whatever its calls in one layer can share."""
        return routing

    @abstractmethod
    def expert_linear(
        self,
        x: Tensor,
        weights: Matrix,
        routing: Routing,
        out: Tensor,
        activation: Activation = "none",
        gated: bool = False,
    ) -> None:
        """A matmul for each choice, with its expert. `x` has a row for each choice or token."""

    @fallback()
    def sum_experts(self, results: Tensor, routing: Routing, out: Tensor, adds: bool) -> None:
        """Sum each token's weighted results, in order, and add that to `out` or store it there."""
        weighted = results.unflatten(0, routing.weights.shape) * routing.weights[:, :, None]
        (out.add_ if adds else out.copy_)(reduce(torch.add, weighted.unbind(1)))

    @fallback()
    def pair_with_previous(self, x: Tensor, batch: Batch, state: Tensor, out: Tensor) -> None:
        """`out[t]` is the row of the token before `t`, or zeros at position 0, and then `x[t]`.

        state: `[blocks, 2 * width]`, each cache block's sixteenth row and its latest. It is all
        that a sequence needs to go on from the end of a chunk or of a shared prefix.
        """
        for token, (slot, position) in enumerate(
            zip(batch.slots, batch.positions.tolist(), strict=True)
        ):
            previous = (
                _state_of(state, batch.block_tables[slot], position - 1)
                if position
                else torch.zeros_like(x[token])
            )
            out[token] = torch.cat([previous, x[token]])
            _state_of(state, batch.block_tables[slot], position).copy_(x[token])

    @abstractmethod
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
        """Rotate the queries in place, and write the rotated keys and the values to the cache.

        qkv: `[tokens, heads.qkv_width]`. rotations: `[positions, heads.size]`, cosines then sines.
        norm: applied to each head first. It has gains for queries, keys and perhaps values.
        query_scales: `[positions]` float32. With no KV heads, `cache` may be any layer's.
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
        sinks: Tensor | None = None,
    ) -> None:
        """Attention of each query over its sequence's cached keys, up to its own or `last_keys`.

        It reads only the queries of `qkv`, and no block that is wholly behind a sequence's window.
        slopes: `[heads.queries]` float32, ALiBi's: what a score loses for each position back.
        sinks: `[heads.queries]` float32: one more score in each softmax, whose value is zero.
        """

    @abstractmethod
    def rope_and_cache_latent(
        self,
        rope_queries: Tensor,
        kv: Tensor,
        norm: Norm,
        rotations: Tensor,
        batch: Batch,
        cache: LatentCache,
    ) -> None:
        """Rotate the queries in place, and cache each token's normalised latent and rotated key.

        rope_queries: `[tokens, heads * rope]`. kv: `[tokens, latent + rope]`, which is spoilt.
        """

    @abstractmethod
    def attend_latent(
        self,
        queries: Tensor,
        rope_queries: Tensor,
        heads: Heads,
        batch: Batch,
        cache: LatentCache,
        out: Tensor,
    ) -> None:
        """Causal attention in which all heads read the latents. `heads.size` is a latent's."""

    @abstractmethod
    def causal_conv(
        self, x: Tensor, taps: Tensor, bias: Tensor, batch: Batch, state: Tensor, out: Tensor
    ) -> None:
        """SiLU of each channel's convolution over its latest tokens.

        taps: `[CONV_TAPS, channels]` float32, the oldest token's first.
        state: `[blocks, (CONV_TAPS - 1) * channels]` float32, the inputs before the next token.
        """

    @abstractmethod
    def linear_attention(
        self,
        qkv: Tensor,
        gates: Tensor,
        recurrence: Recurrence,
        batch: Batch,
        state: Tensor,
        out: Tensor,
    ) -> None:
        """Run `recurrence` a token at a time. A chunked scan would round differently.

        gates: each head's `a`, and then for the delta rule each head's `b`.
        state: `[blocks, heads.state_width]` float32.
        """

    @fallback()
    def apply_bitmask(self, logits: Tensor, rows: Tensor, masks: Tensor) -> None:
        """In row `rows[i]`, ban each token `t` for which bit `t % 32` of `masks[i, t // 32]` is 0.

        Both are int32.
        """
        tokens = torch.arange(logits.shape[1], device=logits.device)
        is_banned = masks[:, tokens // 32] >> tokens % 32 & 1 == 0
        logits[rows] = logits[rows].masked_fill(is_banned, -torch.inf)

    @fallback()
    def penalise(
        self, logits: Tensor, slots: Tensor, positions: Tensor, table: SamplingTable
    ) -> None:
        """Apply each row's penalties in place, for its history up to and including its position."""

        def occurrences(tokens: Tensor) -> Tensor:
            known = tokens[(tokens >= 0) & (tokens < logits.shape[1])]
            return torch.bincount(known, minlength=logits.shape[1])

        for row, slot, position in zip(logits, slots.tolist(), positions.tolist(), strict=True):
            history = table.history[slot, : position + 1]
            repetition = table.repetition_penalty[slot]
            repeated = torch.where(row > 0, row / repetition, row * repetition)
            row.copy_(torch.where(occurrences(history) > 0, repeated, row))
            times = occurrences(history[int(table.prompt_length[slot]) :])
            row -= table.frequency_penalty[slot] * times + table.presence_penalty[slot] * (
                times > 0
            )

    @fallback()
    def sample(
        self, logits: Tensor, slots: Tensor, positions: Tensor, table: SamplingTable, out: Tensor
    ) -> None:
        """Draw a token for each row: temperature, then top-k, top-p and min-p.

        The noise is a function of the slot's key, the position and the token. Tokens that tie at
        a cut-off all stay. At temperature 0 the lowest id among the highest logits wins.
        """
        for row, (slot, position) in enumerate(
            zip(slots.tolist(), positions.tolist(), strict=True)
        ):
            out[row] = _draw(logits[row].cpu(), table, slot, position)

    @fallback()
    def cut_off(self, logits: Tensor, slots: Tensor, table: SamplingTable, out: Tensor) -> None:
        """The lowest logit of each row that top-k, top-p and min-p keep, at a temperature above 0.

        Weights are summed as integers, which gives one result in any order.
        """
        temperature, top_k, top_p, min_p = (
            column[slots, None]
            for column in (table.temperature, table.top_k, table.top_p, table.min_p)
        )
        ranked, count = logits.sort(descending=True).values, logits.shape[1]
        weights = ((ranked - ranked[:, :1]) / temperature).exp()
        kth = torch.where(top_k > 0, top_k.clamp(max=count), count).long() - 1
        is_kept = ranked >= ranked.gather(1, kth)
        masses = (weights * is_kept * 2.0**40).long()
        above = masses.cumsum(1) - masses
        is_kept &= (above < top_p.double() * masses.sum(1, keepdim=True)) | (top_p >= 1)
        is_kept &= weights >= min_p
        out.copy_(torch.where(is_kept, ranked, ranked[:, :1]).amin(1))

    @fallback("logits", "out")
    def log_sum_exp(self, logits: Tensor, out: Tensor) -> None:
        out.copy_(logits.logsumexp(-1))

    def capture(self, operations: Callable[[], None]) -> Callable[[], None] | None:
        """A quicker way to call `operations` again, or None if one of them falls back to PyTorch.

        A replay reads and writes the same tensors, with whatever they hold by then.
        Capturing may run the operations, too.
        """
        self.is_capturing = True
        try:
            return self._capture(operations)
        except NotCapturableError:
            return None
        finally:
            self.is_capturing = False

    def _capture(self, operations: Callable[[], None]) -> Callable[[], None]:
        return operations


def normed(x: Tensor, norm: Norm) -> Tensor:
    if norm.shift is not None:
        return layer_norm(x.float(), x.shape[-1:], norm.gain, norm.shift, norm.epsilon)
    groups = x.float().unflatten(-1, (norm.groups, x.shape[-1] // norm.groups))
    return rms_norm(groups, groups.shape[-1:], eps=norm.epsilon).flatten(-2) * norm.gain


def _scale_bytes(dtype: torch.dtype | None) -> int:
    return SCALE_BYTES * (dtype in (torch.int8, FP8_CACHE))


def _route(scores: Tensor, choices: int, router: Router) -> tuple[Tensor, Tensor]:
    def ranking(values: Tensor) -> Tensor:
        return values.sort(descending=True, stable=True).indices

    weights = scores.sigmoid() if router.is_sigmoid else scores.softmax(0)
    merits = (weights if router.is_sigmoid else scores) + (
        0 if router.bias is None else router.bias
    )
    if router.groups > 1:
        groups = merits.view(router.groups, -1)
        groups[ranking(groups.topk(2).values.sum(1))[router.chosen_groups :]] = -torch.inf
    chosen = ranking(merits)[:choices].sort().values
    weights = weights[chosen] / (weights[chosen].sum() + 1e-20 if router.renormalises else 1)
    return chosen, weights if router.scales is None else weights * router.scales[chosen]


def _state_of(state: Tensor, block_table: Tensor, position: int) -> Tensor:
    sixteenth, latest = state[int(block_table[position // BLOCK_TOKENS])].chunk(2)
    return latest if (position + 1) % BLOCK_TOKENS else sixteenth


def _draw(logits: Tensor, table: SamplingTable, slot: int, position: int) -> int:
    if not logits.max().isfinite():
        return NO_TOKEN
    if (temperature := float(table.temperature[slot])) == 0:
        return int(logits.argmax())
    weights = ((logits.double() - logits.max()) / temperature).exp()
    descending, order = logits.sort(descending=True)
    if 0 < (top_k := int(table.top_k[slot])) < len(logits):
        weights[logits < descending[top_k - 1]] = 0
    if (top_p := float(table.top_p[slot])) < 1:
        mass = weights[order].cumsum(0)
        weights[logits < descending[torch.searchsorted(mass, top_p * mass[-1])]] = 0
    weights[weights < float(table.min_p[slot])] = 0
    uniform = _noise(int(table.noise_key[slot]), position, len(logits))
    return int((-torch.log1p(-uniform) / weights).argmin())


def _noise(key: int, position: int, tokens: int) -> Tensor:
    """Uniform on (0, 1) for each token: SplitMix64's output function, applied to a counter."""
    counters = np.arange(tokens, dtype=np.uint64) + np.uint64(position << 32)
    bits = counters * np.uint64(0x9E3779B97F4A7C15) + np.uint64(key % 2**64)
    bits = (bits ^ bits >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ bits >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return torch.from_numpy(((bits >> np.uint64(32)) + 0.5) * 2.0**-32)
