"""The decoder of every family. Each rank computes its own columns, and gathers the rest."""

from dataclasses import dataclass, field
from typing import NamedTuple

from torch import Tensor

from lockstep.engine.distributed.group import RankGroup
from lockstep.engine.distributed.shard import Shard
from lockstep.engine.distributed.sharded import Sharded
from lockstep.engine.families.spec import ModelSpec
from lockstep.engine.model.activations import Activations
from lockstep.engine.model.weights import FilterWeights, LayerWeights, Weights
from lockstep.kernels.interface import Batch, Kernels, Matrix, Norm, Routing


class Cache(NamedTuple):
    """Both are `[layers, blocks, ...]`, so whatever shares or frees a block does so for both."""

    keys_and_values: Tensor
    filter_state: Tensor


class _Branch(NamedTuple):
    """What a sublayer adds to the residual stream: `inputs Wᵀ`. We hold our part of `inputs`."""

    inputs: Sharded
    weights: Matrix


@dataclass(frozen=True)
class Decoder:
    spec: ModelSpec
    shard: Shard
    weights: Weights
    kernels: Kernels
    group: RankGroup = field(default_factory=RankGroup)

    def forward(
        self,
        tokens: Tensor,
        batch: Batch,
        cache: Cache,
        x: Activations,
        wanted: Tensor | None = None,
    ) -> None:
        """Leave each token's final state in `x.normed`, or only the `wanted` rows', end to end."""
        kernels, weights = self.kernels, self.weights
        norms = [*(layer.attention_norm for layer in weights.layers), weights.final_norm]

        kernels.embed(
            tokens,
            weights.embedding,
            self.shard.vocabulary.mine.start,
            x.hidden.whole,
            weights.embedding_scale,
        )
        self.group.all_reduce(x.hidden.whole)  # exact: for each token, all ranks but one add zeros
        kernels.norm(x.hidden.whole, norms[0], x.normed)

        batch = kernels.plan_attention(self.shard.heads, batch)
        for layer, next_norm, *parts in zip(weights.layers, norms[1:], *cache, strict=True):
            layer_cache = Cache(*parts)
            self._fill_cache(layer, batch, layer_cache, x)
            # Past the last layer's keys and values, the other rows are of no use.
            if wanted is not None and layer is weights.layers[-1]:
                if not len(wanted):
                    return
                x = x.narrowed_to(wanted)
                batch = Batch(batch.slots[wanted], batch.positions[wanted], batch.block_tables)
                batch = kernels.plan_attention(self.shard.heads, batch)
            branches = [self._attend(layer, batch, layer_cache, x)]
            if layer.mlp_norm and self.spec.is_parallel:
                kernels.norm(x.hidden.whole, layer.mlp_norm, x.normed)
            elif layer.mlp_norm:
                self._add_and_norm([branches.pop()], layer.mlp_norm, x)
            if layer.router:
                self._add_experts(layer, layer.router, x)
            else:
                branches.append(self._mlp(layer, x))
            self._add_and_norm(branches, next_norm, x)

    def project(self, states: Tensor, logits: Tensor) -> None:
        """Only the leader samples, so only its `logits` are filled."""
        split = self.shard.vocabulary
        is_rank_major = split.size > 1 and self.kernels.reads_rank_major
        parts = Sharded.rank_major(logits, split) if is_rank_major else Sharded(logits, split)
        self.kernels.linear(states, self.weights.output_head, parts.mine)
        self.group.all_gather(parts, to_leader=True)
        if is_rank_major and split.rank == 0:
            parts.unpack(logits)

    def _fill_cache(self, layer: LayerWeights, batch: Batch, cache: Cache, x: Activations) -> None:
        kernels, heads = self.kernels, self.shard.heads
        if layer.filter:
            self._filter(layer.filter, batch, cache.filter_state, x)
            kernels.linear(x.filtered, layer.qkv, x.qkv[:, : layer.qkv.outputs])
            kernels.linear(x.normed, layer.filter.value, x.qkv[:, layer.qkv.outputs :])
        else:
            kernels.linear(x.normed, layer.qkv, x.qkv)
        kernels.rope_and_cache(
            x.qkv, self.weights.rotations, heads, batch, cache.keys_and_values, layer.head_norm
        )

    def _attend(self, layer: LayerWeights, batch: Batch, cache: Cache, x: Activations) -> _Branch:
        self.kernels.attend(
            x.qkv,
            self.shard.heads,
            batch,
            cache.keys_and_values,
            x.attended.mine,
            self.weights.alibi_slopes,
        )
        return _Branch(x.attended, layer.attention_output)

    def _filter(self, weights: FilterWeights, batch: Batch, state: Tensor, x: Activations) -> None:
        """It mixes all channels, so every rank computes all of it."""
        kernels, (first, second), edge = (
            self.kernels,
            weights.convolutions,
            2 * self.spec.hidden_size,
        )
        kernels.pair_with_previous(x.normed, batch, state[:, :edge], x.paired_inputs)
        kernels.linear(x.paired_inputs, first, x.half_filtered)
        kernels.pair_with_previous(x.half_filtered, batch, state[:, edge:], x.paired_halves)
        kernels.linear(x.paired_halves, second, x.filtered)
        kernels.norm(x.filtered, weights.norm, x.filtered, addend=x.normed)

    def _mlp(self, layer: LayerWeights, x: Activations) -> _Branch:
        expand = self.kernels.gated_linear if self.spec.layout.gate else self.kernels.linear
        expand(x.normed, layer.up, x.expanded.mine, self.spec.activation)
        return _Branch(x.expanded, layer.down)

    def _add_experts(self, layer: LayerWeights, router: Matrix, x: Activations) -> None:
        kernels, results = self.kernels, x.expert_results.flatten(0, 1)
        routing = Routing(x.chosen_experts, x.expert_weights)
        kernels.linear(x.normed, router, x.expert_scores)
        kernels.route(x.expert_scores, routing)
        routing = kernels.group_by_expert(routing, self.spec.experts)
        kernels.expert_linear(x.normed, layer.up, routing, x.expanded.mine, self.spec.activation)
        self.group.all_gather(x.expanded)
        kernels.expert_linear(x.expanded.whole, layer.down, routing, results, gate=None)
        kernels.add_experts(results, routing, x.hidden.mine)

    def _add_and_norm(self, branches: list[_Branch], norm: Norm, x: Activations) -> None:
        """Add the branches to `hidden`, complete it on every rank, and normalise it."""
        kernels, group = self.kernels, self.group
        if self.shard.splits_inputs:
            for number, (inputs, weights) in enumerate(branches):
                (kernels.add_linear if number else kernels.linear)(inputs.mine, weights, x.normed)
            group.all_reduce(x.normed)
            kernels.norm(x.hidden.whole, norm, x.normed, addend=x.normed)
        else:
            for inputs, weights in branches:
                group.all_gather(inputs)
                kernels.add_linear(inputs.whole, weights, x.hidden.mine)
            group.all_gather(x.hidden)
            kernels.norm(x.hidden.whole, norm, x.normed)
