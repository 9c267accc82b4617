"""The decoder of every family. Each rank computes its own columns, and gathers the rest."""

from collections.abc import Iterable, Iterator
from dataclasses import is_dataclass, replace
from functools import reduce

import torch
from torch import Tensor

from lockstep.engine.distributed.group import RankGroup, Sharded
from lockstep.engine.distributed.shard import WHOLE
from lockstep.engine.families.spec import ModelSpec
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
    """

    embedding_lora: LoRA | None = None  # whole on every rank. Its inputs are the tokens

    def __init__(self, spec: ModelSpec, loader: WeightLoader) -> None:
        self.spec, self.shard, self.kernels = spec, loader.shard, loader.kernels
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
        spec, self.slots = self.spec, loader.slots
        self.pooler = Pooler(spec.pooling, replace(loader, slots=None)) if spec.pooling else None
        self._load_tables(loader)  # first, while there is most room for a passing copy of one
        self.sublayers = [
            sublayer
            for number, layer in enumerate(spec.layers)
            for sublayer in Sublayer.load_layer(layer, loader.at(layer=number))
        ]
        self.final_norm = loader.norm(spec.final_norm)
        loader.reader.refuse_leftovers(spec.unused)
        writers = [index for index, block in enumerate(spec.blocks) if block.caches(self.shard)]
        writers += [spec.blocks.index(spec.attention[-1])] if spec.is_bidirectional else []
        self._last_writer = max(writers, default=0)
        self._taps: dict[int, list[int]] = {}  # by sublayer: where its input goes in `tapped`
        self.tapped: Buffer | None = None
        embedded = embedding_buffer(spec.hidden_size)
        self._kept = (embedded,) if embedded in self.buffers else ()

    @property
    def buffers(self) -> list[Buffer]:
        return [each for each in self._attributes() if isinstance(each, Buffer)]

    @property
    def weight_bytes(self) -> int:
        weights = [each for each in self._attributes() if isinstance(each, Matrix | Norm)]
        return sum({id(tensor): tensor.nbytes for tensor in _tensors_in(weights)}.values())

    def tap(self, layers: tuple[int, ...]) -> None:
        """Have every pass leave these layers' inputs side by side, in `x[tapped]`."""
        self.tapped = Buffer("tapped", len(layers) * self.spec.hidden_size)
        for place, layer in enumerate(layers):
            first = [sublayer.layer for sublayer in self.sublayers].index(layer)
            self._taps.setdefault(first, []).append(place)

    def embed(
        self, tokens: Tensor, batch: Batch, cache: KVCache, x: Activations, inputs: RowInputs
    ) -> None:
        """Begin the stream, for `forward`."""
        self._embed(replace(self._begin_pass(tokens, batch, cache, x), inputs=inputs))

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
        results, layer = list[tuple[Sublayer, Branch]](), -1
        for index, sublayer in enumerate(self.sublayers):
            if sublayer.layer != layer:
                layer = sublayer.layer
                _add_image_features(step, layer)
            if not sublayer.is_parallel:
                self.stream.add_and_norm(step, results, sublayer.norm)
                results = []
            elif sublayer.norm:
                self.kernels.norm(step.hidden.whole, sublayer.norm, step.normed)
            if self.tapped and index in self._taps:
                self._copy_stream(step, x[self.tapped], self._taps[index])
            block, tensors = sublayer.block, cache.of_blocks[index]
            block.write_cache(step, tensors)
            # Once every cache is written, the other tokens are of no use.
            if wanted is not None and index >= self._last_writer and not results:
                if not len(wanted):
                    return
                step, wanted = self._narrowed(step, wanted, cache, block.carried), None
            results.append((sublayer, block.forward(step, tensors)))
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
        spec, scale = self.spec, self.spec.embedding_scale
        self.embedding = loader.token_table(spec.embedding, self.vocabulary)
        self.embedding_scale = (
            loader.in_working_type(scale) if spec.rounds_embedding_scale else scale
        )
        if (head := spec.output_head) and spec.ties_embedding and not loader.reader.finds(head):
            self.output_head = self.embedding
        elif head:
            self.output_head = loader.token_table(
                head, self.vocabulary, spec.normalises_output_head
            )
        if head and not spec.normalises_output_head:
            whole = Part(head, spec.vocabulary_size, self.vocabulary.mine)
            self.output_head = loader.adaptable(self.output_head, [whole])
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

    def _copy_stream(self, step: ForwardPass, tapped: Tensor, places: list[int]) -> None:
        for place in places:
            out = tapped.split(self.spec.hidden_size, dim=1)[place]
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
