"""The decoder's working memory: rows for each token, shared by all layers."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from lockstep.engine.distributed.shard import Shard, Split
from lockstep.engine.distributed.sharded import Sharded
from lockstep.engine.families.spec import ModelSpec
from lockstep.kernels.interface import Kernels


@dataclass(frozen=True)
class Activations:
    """Every buffer starts with `[tokens]`. Those that a model does not use have no width."""

    hidden: Sharded  # [hidden_size], the residual stream
    normed: Tensor  # [hidden_size]
    qkv: Tensor  # [this rank's heads]
    attended: Sharded  # [query_heads * head_size]
    expanded: Sharded  # [mlp_size], with a row for each of a token's experts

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

        def sharded(split: Split, rows: int = tokens) -> Sharded:
            is_rank_major = shard.is_gathered and kernels.reads_rank_major and split.is_regular
            shape = (split.size, rows, split.widest) if is_rank_major else (rows, split.total)
            whole = torch.zeros(shape, dtype=kernels.activation_type, device=kernels.device)
            return Sharded(whole, split)

        choices = spec.experts_per_token if spec.experts else 0
        whole, half = spec.filter_widths or (0, 0)
        return cls(
            hidden=sharded(shard.hidden),
            normed=buffer(spec.hidden_size),
            qkv=buffer(shard.heads.qkv_width),
            attended=sharded(shard.queries),
            expanded=sharded(shard.mlp, tokens * spec.experts_per_token),
            expert_scores=buffer(spec.experts, dtype=torch.float32),
            chosen_experts=buffer(choices, dtype=torch.int32),
            expert_weights=buffer(choices, dtype=torch.float32),
            expert_results=buffer(choices, shard.hidden.width),
            paired_inputs=buffer(2 * whole),
            half_filtered=buffer(half),
            paired_halves=buffer(2 * half),
            filtered=buffer(whole),
        )

    @property
    def size_bytes(self) -> int:
        buffers = vars(self).values()
        return sum((each.whole if isinstance(each, Sharded) else each).nbytes for each in buffers)

    def first(self, tokens: int) -> "Activations":
        def cut(buffer: Tensor | Sharded) -> Any:
            if isinstance(buffer, Tensor):
                return buffer[:tokens]
            return buffer.first(tokens * buffer.whole.shape[-2] // len(self.normed))

        return Activations(*map(cut, vars(self).values()))

    def narrowed_to(self, rows: Tensor) -> "Activations":
        """Move `rows` to the front, with what a layer still needs of them before it attends."""
        narrowed = self.first(len(rows))
        narrowed.hidden.whole.copy_(self.hidden.whole.index_select(-2, rows))
        narrowed.normed.copy_(self.normed.index_select(0, rows))
        narrowed.qkv.copy_(self.qkv.index_select(0, rows))
        return narrowed
