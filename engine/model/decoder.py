"""The transformer decoder. Each rank computes its own columns, and the group gathers the rest."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from lockstep.engine.model.shard import Shard, Split
from lockstep.engine.model.spec import ModelSpec
from lockstep.engine.model.weights import Weights
from lockstep.engine.parallel.group import RankGroup
from lockstep.kernels.interface import Batch, Kernels, Matrix


@dataclass(frozen=True)
class Activations:
    """A row for each token, shared by all layers, so that a step allocates nothing."""

    hidden: Tensor  # [tokens, hidden_size], the residual stream
    normed: Tensor  # [tokens, hidden_size]
    qkv: Tensor  # [tokens, this rank's heads]
    attended: Tensor  # [tokens, query_heads * head_size]
    gated: Tensor  # [tokens, mlp_size]

    def first(self, tokens: int) -> "Activations":
        return Activations(*(buffer[:tokens] for buffer in vars(self).values()))


@dataclass(frozen=True)
class Decoder:
    spec: ModelSpec
    shard: Shard
    weights: Weights
    rotations: Tensor  # [positions, head_size]
    kernels: Kernels
    group: RankGroup = field(default_factory=RankGroup)

    def allocate(self, tokens: int) -> Activations:
        def buffer(width: int) -> Tensor:
            return torch.zeros(
                tokens, width, dtype=self.kernels.activation_type, device=self.kernels.device
            )

        return Activations(
            hidden=buffer(self.spec.hidden_size),
            normed=buffer(self.spec.hidden_size),
            qkv=buffer(self.shard.heads.qkv_width),
            attended=buffer(self.spec.query_heads * self.spec.head_size),
            gated=buffer(self.spec.mlp_size),
        )

    def forward(self, tokens: Tensor, batch: Batch, cache: Tensor, x: Activations) -> None:
        """Leave each token's final state in `x.normed`. cache: `[layers, blocks, ...]`."""
        kernels, shard, weights = self.kernels, self.shard, self.weights
        gains = [*(layer.attention_norm for layer in weights.layers), weights.final_norm]

        kernels.embed(tokens, weights.embedding, shard.vocabulary.mine.start, x.hidden)
        self.group.add(x.hidden)  # exact: for each token, all ranks but one add zeros
        kernels.rms_norm(x.hidden, gains[0], self.spec.norm_epsilon, x.normed)

        for layer, layer_cache, next_gain in zip(weights.layers, cache, gains[1:], strict=True):
            kernels.linear(x.normed, layer.qkv, x.qkv)
            kernels.rope_and_cache(x.qkv, self.rotations, shard.heads, batch, layer_cache)
            kernels.attend(
                x.qkv, shard.heads, batch, layer_cache, x.attended[:, shard.queries.mine]
            )
            self._add_and_norm(x.attended, shard.queries, layer.attention_output, layer.mlp_norm, x)

            kernels.gated_linear(x.normed, layer.gate_and_up, x.gated[:, shard.mlp.mine])
            self._add_and_norm(x.gated, shard.mlp, layer.down, next_gain, x)

    def project(self, states: Tensor, logits: Tensor) -> None:
        self.kernels.linear(states, self.weights.output_head, logits[:, self.shard.vocabulary.mine])
        self.group.gather(logits, self.shard.vocabulary)

    def _add_and_norm(
        self, inputs: Tensor, split: Split, weights: Matrix, gain: Tensor, x: Activations
    ) -> None:
        """`hidden += inputs Wᵀ`, then `normed = norm(hidden)`. We hold our `split` of `inputs`."""
        kernels, group, epsilon = self.kernels, self.group, self.spec.norm_epsilon
        if self.shard.splits_inputs:
            kernels.linear(inputs[:, split.mine], weights, x.normed)
            group.add(x.normed)
            kernels.rms_norm(x.hidden, gain, epsilon, x.normed, addend=x.normed)
        else:
            group.gather(inputs, split)
            kernels.add_linear(inputs, weights, x.hidden[:, self.shard.hidden.mine])
            group.gather(x.hidden, self.shard.hidden)
            kernels.rms_norm(x.hidden, gain, epsilon, x.normed)
