"""The decoder of every family. Each rank computes its own columns, and gathers the rest."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import is_dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lockstep.engine.distributed.group import RankGroup, Sharded
from lockstep.engine.families.blocks import (
    AttentionSpec,
    BlockSpec,
    FilteredAttentionSpec,
    MLPSpec,
    MoESpec,
)
from lockstep.engine.families.spec import ModelSpec
from lockstep.engine.loading.loader import WeightLoader
from lockstep.engine.model.activations import Activations, Buffer
from lockstep.engine.model.layers.attention import Attention
from lockstep.engine.model.layers.block import Block, Branch, ForwardPass
from lockstep.engine.model.layers.filtered_attention import FilteredAttention
from lockstep.engine.model.layers.mlp import MLP
from lockstep.engine.model.layers.moe import MoE
from lockstep.kernels.operands import Batch, Matrix, Norm

BLOCKS: dict[type[BlockSpec], Callable[[Any, WeightLoader], Block]] = {
    AttentionSpec: Attention,
    FilteredAttentionSpec: FilteredAttention,
    MLPSpec: MLP,
    MoESpec: MoE,
}


class _Sublayer(NamedTuple):
    """A block, in its place on the residual stream."""

    norm: Norm | None
    block: Block
    is_parallel: bool  # with the one before it, so that both read the same stream


class Decoder:
    """One rank's shard of a model: the embedding, the blocks of each layer, and the output head."""

    def __init__(self, spec: ModelSpec, loader: WeightLoader) -> None:
        self.spec, self.shard, self.kernels = spec, loader.shard, loader.kernels
        self.group = RankGroup()  # until the ranks have met
        self.hidden = Buffer("hidden", self.shard.columns(spec.hidden_size))
        self.normed = Buffer("normed", spec.hidden_size)
        self.vocabulary = self.shard.columns(spec.vocabulary_size)
        self.embedding = loader.token_table(spec.embedding, self.vocabulary)
        # Rounded to the working type first, as the model's own code does.
        scale_type = loader.reader.dtype or self.kernels.activation_type
        self.embedding_scale = torch.tensor(spec.embedding_scale, dtype=scale_type).item()
        self.output_head = (  # before the layers, while there is most room for a passing copy of it
            self.embedding
            if spec.ties_embedding and not loader.reader.finds(spec.output_head)
            else loader.token_table(spec.output_head, self.vocabulary, spec.normalises_output_head)
        )
        self.sublayers = [
            _load_sublayer(block, loader.at(layer=number), layer.is_parallel and place > 0)
            for number, layer in enumerate(spec.layers)
            for place, block in enumerate(layer.blocks)
        ]
        self.final_norm = loader.norm(spec.final_norm)
        loader.reader.refuse_leftovers(spec.unused)

    @property
    def buffers(self) -> list[Buffer]:
        return [each for each in self._attributes() if isinstance(each, Buffer)]

    @property
    def weight_bytes(self) -> int:
        weights = [each for each in self._attributes() if isinstance(each, Matrix | Norm)]
        return sum({id(tensor): tensor.nbytes for tensor in _tensors_in(weights)}.values())

    def forward(
        self,
        tokens: Tensor,
        batch: Batch,
        caches: list[list[Tensor]],
        x: Activations,
        wanted: Tensor | None = None,
    ) -> None:
        """Leave each token's final state in `x[normed]`, or only the `wanted` ones', end to end.

        `caches` has the tensors of each block.
        """
        step, branches = self._begin_pass(batch, x), list[Branch]()
        hidden, first_token = step.hidden.whole, self.vocabulary.mine.start
        self.kernels.embed(tokens, self.embedding, first_token, hidden, self.embedding_scale)
        self.group.all_reduce(hidden)  # exact: for each token, all ranks but one add zeros
        for index, (norm, block, is_parallel) in enumerate(self.sublayers):
            if norm and (index == 0 or is_parallel):
                self.kernels.norm(step.hidden.whole, norm, step.normed)
            elif norm:
                self._add_and_norm(step, branches, norm)
                branches = []
            block.write_cache(step, caches[index])
            # Once every cache is written, the other tokens are of no use.
            if wanted is not None and not branches and not any(caches[index + 1 :]):
                if not len(wanted):
                    return
                step, wanted = self._narrowed(step, wanted, block.carried), None
            if branch := block.forward(step, caches[index]):
                branches.append(branch)
        self._add_and_norm(step, branches, self.final_norm)

    def compute_logits(self, states: Tensor, logits: Tensor) -> None:
        """Only the leader samples, so only its `logits` are filled."""
        split = self.vocabulary
        is_rank_major = split.size > 1 and self.kernels.reads_rank_major
        parts = Sharded.rank_major(logits, split) if is_rank_major else Sharded(logits, split)
        self.kernels.linear(states, self.output_head, parts.mine)
        self.group.all_gather(parts, to_leader=True)
        if is_rank_major and split.rank == 0:
            parts.unpack(logits)

    def _begin_pass(self, batch: Batch, x: Activations) -> ForwardPass:
        hidden, normed = x.sharded(self.hidden), x[self.normed]
        return ForwardPass(self.kernels, self.group, batch, x, hidden, normed)

    def _narrowed(self, step: ForwardPass, rows: Tensor, kept: tuple[Buffer, ...]) -> ForwardPass:
        x = step.x.narrowed_to(rows, (self.hidden, self.normed, *kept))
        slots, positions = step.batch.slots[rows], step.batch.positions[rows]
        return self._begin_pass(Batch(slots, positions, step.batch.block_tables), x)

    def _add_and_norm(self, step: ForwardPass, branches: list[Branch], norm: Norm) -> None:
        """Add the branches to the residual stream, complete it on every rank, and normalise it."""
        kernels, group, hidden, normed = self.kernels, self.group, step.hidden, step.normed
        if self.shard.splits_inputs:
            for number, (inputs, weights) in enumerate(branches):
                (kernels.add_linear if number else kernels.linear)(inputs.mine, weights, normed)
            group.all_reduce(normed)
            kernels.norm(hidden.whole, norm, normed, addend=normed)
        else:
            for inputs, weights in branches:
                group.all_gather(inputs)
                kernels.add_linear(inputs.whole, weights, hidden.mine)
            group.all_gather(hidden)
            kernels.norm(hidden.whole, norm, normed)

    def _attributes(self) -> Iterator[object]:
        yield from vars(self).values()
        for norm, block, _ in self.sublayers:
            yield from (norm, *vars(block).values())


def _load_sublayer(spec: BlockSpec, loader: WeightLoader, is_parallel: bool) -> _Sublayer:
    assert spec.norm or is_parallel
    norm = loader.norm(spec.norm) if spec.norm else None
    return _Sublayer(norm, BLOCKS[type(spec)](spec, loader), is_parallel)


def _tensors_in(values: Iterable[object]) -> Iterator[Tensor]:
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif is_dataclass(value):
            yield from _tensors_in(vars(value).values())
