"""Draft heads: a layer or two that continue from the model's own hidden states.

A head's row for position p reads the model's state at p and the token at p + 1, and drafts the
token at p + 2. Its runner puts each rank's columns of that state in the stream.
"""

from abc import ABC, abstractmethod

import torch
from torch import Tensor

from lockstep.engine.families.spec import EagleSpec, ModelSpec, MTPSpec
from lockstep.engine.families.stored import Stored
from lockstep.engine.loading.loader import Part, WeightLoader
from lockstep.engine.model.activations import Activations, Buffer
from lockstep.engine.model.decoder import Decoder
from lockstep.engine.model.layers.block import (
    ForwardPass,
    embedding_buffer,
)
from lockstep.kernels.operands import Matrix


class DraftHead(Decoder, ABC):
    """It is divided among the ranks as the model is, and so can borrow its token tables."""

    token_ids: Tensor | None = None  # of its outputs, if it has fewer than the model

    def __init__(self, spec: ModelSpec, loader: WeightLoader, model: Decoder) -> None:
        self.model = model
        super().__init__(spec, loader)

    @abstractmethod
    def read_states(self, x: Activations, out: Tensor) -> None:
        """From the model's buffers after a pass, make this rank's columns of the states."""

    @abstractmethod
    def own_states(self, x: Activations) -> Tensor:
        """The same columns after its own pass, which stand in for the model's next states."""

    def _load_tables(self, loader: WeightLoader) -> None:
        self.embedding, self.embedding_scale = self.model.embedding, 1.0
        self.output_head = self.model.output_head


class MTPHead(DraftHead):
    spec: MTPSpec

    def read_states(self, x: Activations, out: Tensor) -> None:
        out.copy_(self.own_states(x))

    def own_states(self, x: Activations) -> Tensor:
        return x[self.stream.normed][:, x.sharded(self.stream.hidden).split.mine]

    def _load_tables(self, loader: WeightLoader) -> None:
        super()._load_tables(loader)
        spec, size = self.spec, self.spec.hidden_size
        self.embedding_norm, self.state_norm = map(
            loader.norm, (spec.embedding_norm, spec.state_norm)
        )
        self.merge = _load_merge(spec.merge, loader, 2 * size)
        self.paired = Buffer("paired", 2 * size)

    def _embed(self, step: ForwardPass) -> None:
        embedding, state = step.x[self.paired].chunk(2, dim=1)
        self._look_up(step, step.normed)
        self.kernels.norm(step.normed, self.embedding_norm, embedding)
        self.group.all_gather(step.hidden)
        self.kernels.norm(step.hidden.whole, self.state_norm, state)
        self.kernels.linear(step.x[self.paired], self.merge, step.hidden.mine)
        self.group.all_gather(step.hidden)


class EagleHead(DraftHead):
    spec: EagleSpec

    def read_states(self, x: Activations, out: Tensor) -> None:
        assert self.model.tapped
        self.kernels.linear(x[self.model.tapped], self.merge, out)

    def own_states(self, x: Activations) -> Tensor:
        return x.sharded(self.stream.hidden).mine

    def _load_tables(self, loader: WeightLoader) -> None:
        super()._load_tables(loader)
        spec, reader = self.spec, loader.reader
        self.outputs = self.shard.columns(count := spec.draft_vocabulary_size)
        if reader.finds(spec.embedding):
            self.embedding = loader.token_table(spec.embedding, self.vocabulary)
        assert spec.output_head
        if reader.finds(spec.output_head) or count != spec.vocabulary_size:
            self.output_head = loader.token_table(spec.output_head, self.outputs)
        ids = torch.arange(count) + reader.source.integers("model.d2t", count)
        self.token_ids = ids.clamp(0, spec.vocabulary_size - 1).to(self.kernels.device)
        self.merge = _load_merge(spec.merge, loader, len(spec.tapped_layers) * spec.model_size)
        self.stream_norm = spec.stream_norm and loader.norm(spec.stream_norm)

    def _embed(self, step: ForwardPass) -> None:
        hidden = step.hidden
        self._look_up(step, step.x[embedding_buffer(self.spec.hidden_size)])
        self.group.all_gather(hidden)
        if self.stream_norm:
            self.kernels.norm(hidden.whole, self.stream_norm, step.normed)
            self.kernels.norm(step.normed[:, hidden.split.mine], None, hidden.mine)
            self.group.all_gather(hidden)


def _load_merge(stored: Stored, loader: WeightLoader, inputs: int) -> Matrix:
    columns = loader.shard.columns(loader.hidden_size)
    merge = loader.of_width(inputs).fused([Part(stored, columns.total, columns.mine)])
    return loader.kernels.compact(merge)
