"""The transformer decoder. Each rank computes its own columns, and the group gathers the rest."""

from dataclasses import dataclass

import torch
from torch import Tensor

from lockstep.engine.model.shard import Shard
from lockstep.engine.model.spec import ModelSpec
from lockstep.engine.model.weights import LayerWeights, Weights
from lockstep.engine.parallel.group import RankGroup
from lockstep.kernels.interface import Batch, Kernels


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
    group: RankGroup

    def allocate(self, tokens: int) -> Activations:
        def buffer(width: int) -> Tensor:
            return torch.zeros(tokens, width, device=self.kernels.device)

        return Activations(
            hidden=buffer(self.spec.hidden_size),
            normed=buffer(self.spec.hidden_size),
            qkv=buffer(self.shard.heads.qkv_width),
            attended=buffer(self.spec.query_heads * self.spec.head_size),
            gated=buffer(self.spec.mlp_size),
        )

    def forward(self, tokens: Tensor, batch: Batch, cache: Tensor, x: Activations) -> None:
        """Leave each token's final state in `x.hidden`. cache: `[layers, blocks, ...]`."""
        self.kernels.embed(
            tokens, self.weights.embedding, self.shard.vocabulary.mine.start, x.hidden
        )
        self.group.add(x.hidden)  # exact: for each token, all ranks but one add zeros
        for layer, layer_cache in zip(self.weights.layers, cache, strict=True):
            self._attention(layer, batch, layer_cache, x)
            self._mlp(layer, x)

    def project(self, states: Tensor, logits: Tensor) -> None:
        """Turn final states, which it overwrites, into logits."""
        kernels, vocabulary = self.kernels, self.shard.vocabulary
        kernels.rms_norm(states, self.weights.final_norm, self.spec.norm_epsilon, states)
        kernels.linear(states, self.weights.output_head, logits[:, vocabulary.mine])
        self.group.gather(logits, vocabulary)

    def _attention(self, layer: LayerWeights, batch: Batch, cache: Tensor, x: Activations) -> None:
        kernels, shard = self.kernels, self.shard
        kernels.rms_norm(x.hidden, layer.attention_norm, self.spec.norm_epsilon, x.normed)
        kernels.linear(x.normed, layer.qkv, x.qkv)
        kernels.rope_and_cache(x.qkv, self.rotations, shard.heads, batch, cache)
        kernels.attend(x.qkv, shard.heads, batch, cache, x.attended[:, shard.queries.mine])
        self.group.gather(x.attended, shard.queries)
        kernels.add_linear(x.attended, layer.attention_output, x.hidden[:, shard.hidden.mine])
        self.group.gather(x.hidden, shard.hidden)

    def _mlp(self, layer: LayerWeights, x: Activations) -> None:
        kernels, shard = self.kernels, self.shard
        kernels.rms_norm(x.hidden, layer.mlp_norm, self.spec.norm_epsilon, x.normed)
        kernels.gated_linear(x.normed, layer.gate_and_up, x.gated[:, shard.mlp.mine])
        self.group.gather(x.gated, shard.mlp)
        kernels.add_linear(x.gated, layer.down, x.hidden[:, shard.hidden.mine])
        self.group.gather(x.hidden, shard.hidden)
