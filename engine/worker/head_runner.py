"""Runs a draft head, and keeps the model's hidden states for it to read.

They are kept for every token, in a twin of each block of the full pool. So a head can begin to
read a sequence at any time, after a prefix hit or a preemption too.
"""

from collections import Counter

import torch
from torch import Tensor

from lockstep.engine.config import EngineConfig
from lockstep.engine.kv_cache.layout import PoolSizes
from lockstep.engine.kv_cache.spec import FULL, Pool
from lockstep.engine.model.activations import Activations
from lockstep.engine.model.draft_heads import DraftHead
from lockstep.engine.worker.model_runner import ModelRunner
from lockstep.kernels.layout import BLOCK_TOKENS


class HeadRunner(ModelRunner):
    decoder: DraftHead

    token_lead = 1

    def __init__(
        self, head: DraftHead, model: ModelRunner, config: EngineConfig, context: int
    ) -> None:
        super().__init__(head, model.device, config, context)
        model.after_forward = self._keep_states
        width = head.shard.columns(head.spec.hidden_size).width
        self._read = self._logits.new_empty(
            self.max_rows, width, dtype=head.kernels.activation_type
        )

    @property
    def block_bytes(self) -> Counter[Pool]:
        return super().block_bytes + Counter({FULL: self._states[0].nbytes})

    def allocate_cache(self, sizes: PoolSizes, dtype: torch.dtype) -> None:
        shape = sizes[FULL] + 1, BLOCK_TOKENS, self._read.shape[1]
        self._states = self.decoder.kernels.empty(*shape, dtype=self._read.dtype)
        super().allocate_cache(sizes, dtype)

    @property
    def _needs_every_row(self) -> bool:
        return True

    def _keep_states(self, x: Activations, blocks: Tensor, positions: Tensor) -> None:
        read = self._read[: len(x[self.decoder.model.stream.normed])]  # with the padding
        self.decoder.read_states(x, read)
        self._states[blocks, positions % BLOCK_TOKENS] = read[: len(blocks)]

    def _before_forward(self, count: int, padding: int) -> None:
        stream = self._activations.first(count + padding).sharded(self.decoder.stream.hidden)
        stream.mine[:count] = self._states[self._places(*self._inputs[1:3, :count])]

    def _after_forward(self, count: int, padding: int, logit_rows: list[list[int]]) -> None:
        """A row that drafts leaves its state for the next, where the model's will soon be."""
        for rows in map(self.device.upload, logit_rows):
            slots, positions = self._inputs[1:3].index_select(1, rows)
            states = self.decoder.own_states(self._activations.first(count + padding))
            self._states[self._places(slots, positions + 1)] = states.index_select(0, rows)

    def _compute_logits(self, rows: list[int], adapters: Tensor | None) -> Tensor:
        logits, ids = super()._compute_logits(rows, adapters), self.decoder.token_ids
        if ids is None:
            return logits
        whole = logits.new_full((len(rows), self.decoder.spec.vocabulary_size), -torch.inf)
        return whole.index_copy_(1, ids, logits)

    def _places(self, slots: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
        return self.cache.tables[FULL][slots, positions // BLOCK_TOKENS], positions % BLOCK_TOKENS
