"""The decoder's working memory: rows for each token, shared by all layers."""

from dataclasses import dataclass

import torch
from torch import Tensor

from lockstep.engine.model.shard import Shard
from lockstep.engine.model.spec import ModelSpec
from lockstep.kernels.interface import Kernels


@dataclass(frozen=True)
class Activations:
    """Every buffer starts with `[tokens]`. Those that a model does not use have no width."""

    hidden: Tensor  # [hidden_size], the residual stream
    normed: Tensor  # [hidden_size]
    qkv: Tensor  # [this rank's heads]
    attended: Tensor  # [query_heads * head_size]
    expanded: Tensor  # [experts_per_token, mlp_size]

    expert_scores: Tensor  # [experts]
    chosen_experts: Tensor  # [experts_per_token]
    expert_weights: Tensor  # [experts_per_token]
    expert_results: Tensor  # [experts_per_token, this rank's hidden columns]

    paired_inputs: Tensor  # [2 * hidden_size]
    half_filtered: Tensor  # [hidden_size / 2]
    paired_halves: Tensor  # [hidden_size]
    filtered: Tensor  # [hidden_size]

    @classmethod
    def allocate(
        cls, spec: ModelSpec, shard: Shard, kernels: Kernels, tokens: int
    ) -> "Activations":
        def buffer(*shape: int, dtype: torch.dtype = kernels.activation_type) -> Tensor:
            return torch.zeros(tokens, *shape, dtype=dtype, device=kernels.device)

        choices = spec.experts_per_token if spec.experts else 0
        whole, half = spec.filter_widths or (0, 0)
        return cls(
            hidden=buffer(spec.hidden_size),
            normed=buffer(spec.hidden_size),
            qkv=buffer(shard.heads.qkv_width),
            attended=buffer(spec.query_heads * spec.head_size),
            expanded=buffer(spec.experts_per_token, spec.mlp_size),
            expert_scores=buffer(spec.experts, dtype=torch.float32),
            chosen_experts=buffer(choices, dtype=torch.int32),
            expert_weights=buffer(choices, dtype=torch.float32),
            expert_results=buffer(choices, shard.hidden.width),
            paired_inputs=buffer(2 * whole),
            half_filtered=buffer(half),
            paired_halves=buffer(2 * half),
            filtered=buffer(whole),
        )

    def first(self, tokens: int) -> "Activations":
        return Activations(*(buffer[:tokens] for buffer in vars(self).values()))

    def narrowed_to(self, rows: Tensor) -> "Activations":
        """Move `rows` to the front, with what a layer still needs of them before it attends."""
        for buffer in (self.hidden, self.normed, self.qkv):
            buffer[: len(rows)] = buffer.index_select(0, rows)
        return self.first(len(rows))
