"""Multi-head latent attention, in its absorbed form for prefill and decode alike.

Queries are mapped into the latent, and results out of it, by a matrix for each head. Those run as
experts, all of which every token chooses. The expanded form would round differently.
"""

import numpy as np
import torch
from torch import Tensor

from lockstep.engine.families.blocks.attention import LatentAttentionSpec
from lockstep.engine.families.blocks.block import NormSpec
from lockstep.engine.families.stored import Rows, Stored, grouped, half_split
from lockstep.engine.loading.loader import Part, WeightLoader
from lockstep.engine.loading.lora import Place
from lockstep.engine.model.activations import Buffer
from lockstep.engine.model.layers.block import Block, Branch, ForwardPass, Projection
from lockstep.kernels.operands import LatentCache, Matrix, Norm, Routing
from lockstep.kernels.quantised import Quantised


class LatentAttention(Block):
    def __init__(self, spec: LatentAttentionSpec, loader: WeightLoader) -> None:
        self.heads, self._module = spec.heads(loader.shard), spec.module
        count, columns = self.heads.queries, loader.shard.heads(spec.query_heads, spec.value_size)
        self._load_inputs(spec, loader)
        self._load_expansion(spec, loader)
        self.output_weights = loader.kernels.compact(
            loader.into_residual(self._stored("o_proj"), columns, spec.has_bias)
        )
        self.rotations = loader.rotations(spec.rope, spec.rope_size, spec.rope_size)
        self.kv = Buffer("latent_kv", spec.latent_size + spec.rope_size)
        self.plain_queries = Buffer("plain_queries", count * spec.plain_size)
        self.rope_queries = Buffer("rope_queries", count * spec.rope_size)
        self.latent_queries = Buffer("latent_queries", count * spec.latent_size)
        self.blended = Buffer("blended_latents", count * spec.latent_size)
        self.values = Buffer("head_values", count * spec.value_size)
        self.attended = Buffer("attended", columns)
        self.every_head = Buffer("every_head", count, torch.int32, numbers_columns=True)
        self.carried = self.plain_queries, self.rope_queries

    def write_cache(self, step: ForwardPass, cache: list[Tensor]) -> None:
        kernels, x, inputs = step.kernels, step.x, step.normed
        kernels.linear(inputs, self.kv_weights, x[self.kv])
        if self.low_rank_weights and self.low_rank:
            kernels.linear(inputs, self.low_rank_weights, inputs := x[self.low_rank])
            kernels.norm(inputs, self.low_rank_norm, inputs)
        kernels.linear(inputs, self.plain_weights, x[self.plain_queries])
        kernels.linear(inputs, self.rope_weights, rotated := x[self.rope_queries])
        kernels.rope_and_cache_latent(
            rotated, x[self.kv], self.latent_norm, self.rotations, step.batch, LatentCache(*cache)
        )

    def forward(self, step: ForwardPass, cache: list[Tensor]) -> Branch:
        kernels, x, heads, out = step.kernels, step.x, self.heads, step.x.sharded(self.attended)

        def by_head(buffer: Buffer) -> Tensor:
            return x[buffer].view(-1, x[buffer].shape[1] // heads.queries)

        if self.key_weights and self.value_weights:  # a rank may have no head
            every = x[self.every_head]
            routing = kernels.group_by_expert(Routing(every, every), heads.queries)
            plain, latent = by_head(self.plain_queries), by_head(self.latent_queries)
            kernels.expert_linear(plain, self.key_weights, routing, latent)
            queries, batch = (x[self.latent_queries], x[self.rope_queries]), step.batch_for(heads)
            kernels.attend_latent(*queries, heads, batch, LatentCache(*cache), x[self.blended])
            blended, values = by_head(self.blended), by_head(self.values)
            kernels.expert_linear(blended, self.value_weights, routing, values)
            kernels.norm(x[self.values], None, out.mine)
        return Projection(out, self.output_weights)

    def _stored(self, name: str) -> Stored:
        return Stored(f"{self._module}.{name}")

    def _load_inputs(self, spec: LatentAttentionSpec, loader: WeightLoader) -> None:
        def norm(name: str, width: int) -> Norm:
            return loader.norm(NormSpec(self._stored(name), spec.inner_epsilon), width)

        def rope_order(heads: int) -> Rows:
            return half_split(heads, spec.rope_size, spec.rope_size, spec.is_rope_interleaved)

        compact, latent, heads = loader.kernels.compact, spec.latent_size, spec.query_heads
        order = np.concatenate([np.arange(latent), latent + rope_order(1)])
        kv = Part(self._stored("kv_a_proj_with_mqa").reordered(order), len(order))
        self.kv_weights = compact(loader.fused([kv], spec.has_bias))
        self.latent_norm = norm("kv_a_layernorm", latent)
        self.low_rank_weights = self.low_rank_norm = self.low_rank = None
        if rank := spec.query_rank:
            low_rank = Part(self._stored("q_a_proj"), rank)
            self.low_rank_weights = compact(loader.fused([low_rank], spec.has_bias))
            self.low_rank_norm, self.low_rank = (
                norm("q_a_layernorm", rank),
                Buffer("low_rank", rank),
            )
            loader = loader.of_width(rank)
        name = self._stored("q_b_proj" if rank else "q_proj").name
        plain, rope = grouped(name, heads, spec.plain_size, spec.rope_size)
        self.plain_weights, self.rope_weights = (
            compact(
                loader.fused([Part(stored, heads * size, loader.shard.heads(heads, size).mine)])
            )
            for stored, size in (
                (plain, spec.plain_size),
                (rope.reordered(rope_order(heads)), spec.rope_size),
            )
        )

    def _load_expansion(self, spec: LatentAttentionSpec, loader: WeightLoader) -> None:
        kernels, reader, count = loader.kernels, loader.reader, self.heads.queries

        def stack(matrices: Tensor) -> Matrix | None:
            packed = (kernels.pack([each.contiguous()]) for each in matrices)
            return kernels.compact(kernels.pack_experts(packed, count)) if count else None

        rows = loader.shard.heads(spec.query_heads, height := spec.plain_size + spec.value_size)
        weights = reader.matrix(
            self._stored("kv_b_proj"), (rows.total, spec.latent_size), rows.mine
        )
        if isinstance(weights, Quantised):
            weights = weights.widened().to(reader.dtype or torch.float32)
        heads = weights.view(count, height, spec.latent_size)
        self.key_weights = stack(heads[:, : spec.plain_size].mT)
        self.value_weights = stack(heads[:, spec.plain_size :])
        if not (slots := loader.slots):
            return
        ((module, _, _),) = reader.places(self._stored("kv_b_proj"), rows.total, rows.mine)
        slots.shapes[module] = shape = rows.total, spec.latent_size
        if self.key_weights and self.value_weights:
            starts, plain = range(rows.mine.start, rows.mine.stop, height), spec.plain_size
            keys = [
                [Place(module, shape, slice(at, at + plain), is_transposed=True)] for at in starts
            ]
            values = [[Place(module, shape, slice(at + plain, at + height))] for at in starts]
            self.key_weights = slots.added_to(self.key_weights, keys)
            self.value_weights = slots.added_to(self.value_weights, values)
