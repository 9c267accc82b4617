"""The decoder of every family. Each rank computes its own columns, and gathers the rest."""

from collections.abc import Iterable, Iterator
from dataclasses import is_dataclass

from torch import Tensor

from lockstep.engine.distributed.group import RankGroup, Sharded
from lockstep.engine.distributed.shard import WHOLE
from lockstep.engine.families.spec import ModelSpec
from lockstep.engine.loading.loader import WeightLoader
from lockstep.engine.model.activations import Activations, Buffer
from lockstep.engine.model.cache import KVCache
from lockstep.engine.model.layers.block import Branch, ForwardPass, embedding_buffer
from lockstep.engine.model.residual import ResidualStream, Sublayer
from lockstep.kernels.operands import Batch, Matrix, Norm


class Decoder:
    """One rank's shard of a model: the embedding, the blocks of each layer, and the output head."""

    def __init__(self, spec: ModelSpec, loader: WeightLoader) -> None:
        self.spec, self.shard, self.kernels = spec, loader.shard, loader.kernels
        self.group = RankGroup()  # until the ranks have met
        self.stream = ResidualStream(spec, self.shard)
        self.vocabulary = self.outputs = self.shard.columns(spec.vocabulary_size)
        self._load_tables(loader)  # first, while there is most room for a passing copy of one
        self.sublayers = [
            sublayer
            for number, layer in enumerate(spec.layers)
            for sublayer in Sublayer.load_layer(layer, loader.at(layer=number))
        ]
        self.final_norm = loader.norm(spec.final_norm)
        loader.reader.refuse_leftovers(spec.unused)
        writers = [index for index, block in enumerate(spec.blocks) if block.caches(self.shard)]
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

    def forward(
        self,
        tokens: Tensor,
        batch: Batch,
        cache: KVCache,
        x: Activations,
        wanted: Tensor | None = None,
    ) -> None:
        """Leave each token's final state in `x[normed]`, or only the `wanted` ones', end to end."""
        step, results = self._begin_pass(tokens, batch, cache, x), list[tuple[Sublayer, Branch]]()
        self._embed(step)
        for index, sublayer in enumerate(self.sublayers):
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

    def compute_logits(self, states: Tensor, logits: Tensor) -> None:
        """Only the leader samples, so only its `logits` are filled."""
        split = self.outputs
        is_rank_major = split.size > 1 and self.kernels.reads_rank_major
        parts = Sharded.rank_major(logits, split) if is_rank_major else Sharded(logits, split)
        self.kernels.linear(states, self.output_head, parts.mine)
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
        self.output_head = (
            self.embedding
            if spec.ties_embedding and not loader.reader.finds(spec.output_head)
            else loader.token_table(spec.output_head, self.vocabulary, spec.normalises_output_head)
        )
        self.positions = spec.position_embedding and loader.token_table(
            spec.position_embedding, WHOLE.columns(spec.context_length)
        )

    def _embed(self, step: ForwardPass) -> None:
        kernels, hidden = self.kernels, step.hidden.whole
        self._look_up(step, hidden)
        for buffer in self._kept:
            kernels.norm(hidden, None, step.x[buffer])
        if self.positions:
            kernels.embed(step.batch.positions, self.positions, 0, step.normed)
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
        place = self.kernels, self.group, self.shard
        return ForwardPass(*place, tokens, batch, cache.window_tables, x, hidden, normed)

    def _narrowed(
        self, step: ForwardPass, rows: Tensor, cache: KVCache, carried: tuple[Buffer, ...]
    ) -> ForwardPass:
        x = step.x.narrowed_to(
            rows, (self.stream.hidden, self.stream.normed, *self._kept, *carried)
        )
        batch = Batch(step.batch.slots[rows], step.batch.positions[rows], step.batch.block_tables)
        return self._begin_pass(step.tokens[rows], batch, cache, x)

    def _attributes(self) -> Iterator[object]:
        for owner in self, self.stream, *self.sublayers, *(each.block for each in self.sublayers):
            yield from vars(owner).values()


def _tensors_in(values: Iterable[object]) -> Iterator[Tensor]:
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif is_dataclass(value):
            yield from _tensors_in(vars(value).values())
