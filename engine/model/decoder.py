"""The decoder of every family. Each rank computes its own columns, and gathers the rest."""

from collections.abc import Iterable, Iterator
from dataclasses import is_dataclass, replace
from functools import reduce

import torch
from torch import Tensor

from lockstep.engine.distributed.group import RankGroup, Sharded
from lockstep.engine.distributed.shard import WHOLE
from lockstep.engine.families.spec import EagleSpec, ModelSpec
from lockstep.engine.loading.loader import Part, WeightLoader
from lockstep.engine.loading.lora import AdapterSlots, Place
from lockstep.engine.model.activations import Activations, Buffer
from lockstep.engine.model.cache import KVCache
from lockstep.engine.model.layers.block import (
    Branch,
    ForwardPass,
    RowInputs,
    embedding_buffer,
)
from lockstep.engine.model.pooler import Pooler
from lockstep.engine.model.residual import ResidualStream, Sublayer
from lockstep.kernels.operands import Batch, LoRA, Matrix, Norm


class Decoder:
    """One rank's shard of a model: the embedding, the blocks of each layer, and the output head.

    An encoder is the same, with attention that looks ahead, and a `pooler` for a head.
    A pipeline stage has some of the layers, and passes the stream on to the next.
    """

    embedding_lora: LoRA | None = None  # whole on every rank. Its inputs are the tokens

    def __init__(
        self, spec: ModelSpec, loader: WeightLoader, head: ModelSpec | None = None
    ) -> None:
        """A draft `head` borrows its tables, and may read its layers' inputs from `x[tapped]`."""
        self.spec, self.shard, self.kernels = spec, loader.shard, loader.kernels
        self._lends_tables = head is not None and self.shard.stage.is_last
        tapped = self._tapped_layers = head.tapped_layers if isinstance(head, EagleSpec) else ()
        self.tapped = Buffer("tapped", len(tapped) * spec.hidden_size) if tapped else None
        self.group = RankGroup()  # until the ranks have met
        self.stream = ResidualStream(spec, self.shard)
        self.vocabulary = self.outputs = self.shard.columns(spec.vocabulary_size)
        self.load(loader)

    def unload(self) -> None:
        """Let go of the weights, to make room for those that `load` will read."""
        for name, value in list(vars(self).items()):
            if isinstance(value, Matrix | LoRA | AdapterSlots) or name == "sublayers":
                delattr(self, name)

    def load(self, loader: WeightLoader) -> None:
        spec, shard, self.slots = self.spec, self.shard, loader.slots
        self.pooler = None
        if spec.pooling and shard.stage.is_last:
            self.pooler = Pooler(spec.pooling, replace(loader, slots=None))
        self._load_tables(loader)  # first, while there is most room for a passing copy of one
        self.sublayers = [
            sublayer
            for number, layer in spec.layers_of(shard).items()
            for sublayer in Sublayer.load_layer(layer, loader.at(layer=number))
        ]
        self.final_norm = loader.norm(spec.final_norm) if shard.stage.is_last else None
        self.leftovers = loader.reader.leftovers(spec.unused)
        writers = (
            index
            for index, block in enumerate(spec.blocks_of(shard))
            if block.caches(shard) or getattr(block, "is_bidirectional", False)
        )
        self._last_writer = max(writers, default=0)
        embedded = embedding_buffer(spec.hidden_size)
        self._kept = (embedded,) if embedded in self.buffers else ()

    @property
    def buffers(self) -> list[Buffer]:
        return [each for each in self._attributes() if isinstance(each, Buffer)]

    @property
    def weight_bytes(self) -> int:
        weights = [each for each in self._attributes() if isinstance(each, Matrix | Norm)]
        return sum({id(tensor): tensor.nbytes for tensor in _tensors_in(weights)}.values())

    def passed_on(self, x: Activations) -> list[Tensor]:
        """What one stage sends to the next, each `[tokens, columns]`."""
        whole = filter(None, [*self._kept, self.tapped])
        return [x.sharded(self.stream.hidden).mine, *map(x.__getitem__, whole)]

    def embed(
        self, tokens: Tensor, batch: Batch, cache: KVCache, x: Activations, inputs: RowInputs
    ) -> None:
        """Begin the stream, for `forward`."""
        if self.shard.stage.is_first:
            self._embed(replace(self._begin_pass(tokens, batch, cache, x), inputs=inputs))
        else:
            self.group.all_gather(x.sharded(self.stream.hidden))

    def forward(
        self,
        tokens: Tensor,
        batch: Batch,
        cache: KVCache,
        x: Activations,
        inputs: RowInputs,
        wanted: Tensor | None = None,
    ) -> None:
        """Leave each token's final state in `x[normed]`, or only the `wanted` ones', end to end."""
        step = replace(self._begin_pass(tokens, batch, cache, x), inputs=inputs)
        results, layer, stage = list[tuple[Sublayer, Branch]](), -1, self.shard.stage
        for index, sublayer in enumerate(self.sublayers):
            begins_layer, layer = sublayer.layer != layer, sublayer.layer
            if begins_layer and (index or stage.is_first):
                _add_image_features(step, layer)
            if not sublayer.is_parallel:
                self.stream.add_and_norm(step, results, sublayer.norm)
                results = []
            elif sublayer.norm:
                self.kernels.norm(step.hidden.whole, sublayer.norm, step.normed)
            if self.tapped and begins_layer:
                self._tap(step, x[self.tapped], layer)
            block, tensors = sublayer.block, cache.of_blocks[index]
            block.write_cache(step, tensors)
            # Once every cache is written, the other tokens are of no use.
            if wanted is not None and index >= self._last_writer and not results:
                if not len(wanted):
                    return
                step, wanted = self._narrowed(step, wanted, cache, block.carried), None
            results.append((sublayer, block.forward(step, tensors)))
        if stage.stop is not None:  # they go in before the last results, wherever the cut is
            _add_image_features(step, stage.stop)
        self.stream.add_and_norm(step, results, self.final_norm)

    def compute_logits(
        self, states: Tensor, logits: Tensor, adapters: Tensor | None = None
    ) -> None:
        """Only the leader samples, so only its `logits` are filled."""
        split = self.outputs
        is_rank_major = split.size > 1 and self.kernels.reads_rank_major
        parts = Sharded.rank_major(logits, split) if is_rank_major else Sharded(logits, split)
        self.kernels.with_adapters(adapters).linear(states, self.output_head, parts.mine)
        if self.spec.logit_softcap:
            self.kernels.softcap(parts.mine, self.spec.logit_softcap)
        self.group.all_gather(parts, to_leader=True)
        if is_rank_major and split.rank == 0:
            parts.unpack(logits)

    def _load_tables(self, loader: WeightLoader) -> None:
        spec, stage = self.spec, self.shard.stage
        head = spec.output_head if stage.is_last else None
        is_tied = head is not None and spec.ties_embedding and not loader.reader.finds(head)
        if stage.is_first or is_tied or self._lends_tables:
            self.embedding = loader.token_table(spec.embedding, self.vocabulary)
        if is_tied:
            self.output_head = self.embedding
        elif head:
            self.output_head = loader.token_table(
                head, self.vocabulary, spec.normalises_output_head
            )
        if head and not spec.normalises_output_head:
            whole = Part(head, spec.vocabulary_size, self.vocabulary.mine)
            self.output_head = loader.adaptable(self.output_head, [whole])
        if stage.is_first:
            self._load_rest_of_embedding(loader)

    def _load_rest_of_embedding(self, loader: WeightLoader) -> None:
        spec, scale = self.spec, self.spec.embedding_scale
        self.embedding_scale = (
            loader.in_working_type(scale) if spec.rounds_embedding_scale else scale
        )
        if loader.slots:
            table = Place(spec.embedding.name, (spec.hidden_size, spec.vocabulary_size))
            self.embedding_lora = loader.slots.allocate([[table]])
        self.positions = spec.position_embedding and loader.token_table(
            spec.position_embedding, WHOLE.columns(spec.positions)
        )
        self.token_types = spec.type_embedding and loader.token_table(
            spec.type_embedding, WHOLE.columns(spec.token_types)
        )

    def _embed(self, step: ForwardPass) -> None:
        kernels, hidden = self.kernels, step.hidden.whole
        self._look_up(step, hidden)
        if self.embedding_lora:
            _adapt_embeddings(step, self.embedding_lora, self.embedding_scale)
        for buffer in self._kept:
            kernels.norm(hidden, None, step.x[buffer])
        added = (self.token_types, step.inputs.token_types), (self.positions, step.batch.positions)
        for table, rows in added:
            if table and rows is not None:
                kernels.embed(rows, table, 0, step.normed)
                kernels.norm(hidden, None, step.normed, addend=step.normed)

    def _look_up(self, step: ForwardPass, out: Tensor) -> None:
        first_token = self.vocabulary.mine.start
        self.kernels.embed(step.tokens, self.embedding, first_token, out, self.embedding_scale)
        self.group.all_reduce(out)  # exact: for each token, all ranks but one add zeros

    def _tap(self, step: ForwardPass, tapped: Tensor, layer: int) -> None:
        places = tapped.split(self.spec.hidden_size, dim=1)
        for number, out in zip(self._tapped_layers, places, strict=True):
            if number == layer:
                self.kernels.norm(step.hidden.whole, None, out)

    def _begin_pass(
        self, tokens: Tensor, batch: Batch, cache: KVCache, x: Activations
    ) -> ForwardPass:
        hidden, normed = x.sharded(self.stream.hidden), x[self.stream.normed]
        place = self.kernels.with_adapters(batch.adapters), self.group, self.shard
        return ForwardPass(*place, tokens, batch, cache.window_tables, x, hidden, normed)

    def _narrowed(
        self, step: ForwardPass, rows: Tensor, cache: KVCache, carried: tuple[Buffer, ...]
    ) -> ForwardPass:
        x = step.x.narrowed_to(
            rows, (self.stream.hidden, self.stream.normed, *self._kept, *carried)
        )
        return self._begin_pass(step.tokens[rows], step.batch.of_rows(rows), cache, x)

    def _attributes(self) -> Iterator[object]:
        for owner in self, self.stream, *self.sublayers, *(each.block for each in self.sublayers):
            yield from vars(owner).values()


def _adapt_embeddings(step: ForwardPass, lora: LoRA, scale: float) -> None:
    """In PyTorch, on single elements only, so that each sum has one order."""
    stream, laid_out = step.hidden.whole, step.hidden.laid_out
    for slot, rank, rows in step.inputs.adapted_embeddings:
        tokens = step.tokens[rows].clamp(0, lora.a.shape[-1] - 1)
        a, b = lora.a[slot, 0, :rank][:, tokens].float(), lora.b[slot, :rank].float()
        gain = reduce(torch.add, map(torch.outer, a, b)) * scale
        changed = stream[..., rows, :] + laid_out(gain)
        stream[..., rows, :] = (changed * laid_out(lora.scales[slot, None])).to(stream.dtype)


def _add_image_features(step: ForwardPass, layer: int) -> None:
    """Before the first layer they replace the embeddings, and before any later one they add."""
    rows, features = step.inputs.image_rows, step.inputs.image_features
    if features is not None and layer < len(features):
        stream, new = step.hidden.whole, step.hidden.laid_out(features[layer])
        stream[..., rows, :] = stream[..., rows, :] + new if layer else new


def _tensors_in(values: Iterable[object]) -> Iterator[Tensor]:
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif is_dataclass(value) and not isinstance(value, LoRA):
            yield from _tensors_in(vars(value).values())
