"""Runs the decoder on one rank, over buffers that stay in place from step to step."""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from lockstep.engine.config import MOST_SPECULATIVE_ROWS, EngineConfig
from lockstep.engine.devices.device import Device
from lockstep.engine.distributed.stage_links import StageLinks
from lockstep.engine.kv_cache.layout import PoolSizes
from lockstep.engine.kv_cache.spec import FULL, STATE, Pool
from lockstep.engine.model.activations import Activations
from lockstep.engine.model.cache import KVCache
from lockstep.engine.model.decoder import Decoder
from lockstep.engine.model.layers.block import RowInputs
from lockstep.engine.scheduling.step import Span
from lockstep.engine.worker.adapters import Adapters
from lockstep.engine.worker.commands import ExecuteModel
from lockstep.engine.worker.row_inputs import RowInputBuffers
from lockstep.kernels.layout import BLOCK_TOKENS, blocks_for
from lockstep.kernels.operands import NO_BLOCK, Batch


class _Shape(NamedTuple):
    tokens: int
    is_mixed: bool
    has_adapters: bool


class _Pass(NamedTuple):
    """The arguments of `Decoder.embed` and `Decoder.forward`."""

    tokens: Tensor
    batch: Batch
    cache: KVCache
    x: Activations
    inputs: RowInputs


class ModelRunner:
    """Runs forward passes: replayed if one of their size was captured, and otherwise eagerly.

    Rows that pad a step to a captured size sit in a spare slot, which holds a spare block.
    """

    token_lead = 0  # how far a row's token is ahead of its position

    def __init__(
        self,
        decoder: Decoder,
        device: Device,
        config: EngineConfig,
        context: int,
        links: StageLinks | None = None,
    ) -> None:
        kernels, tokens = decoder.kernels, config.step_tokens
        self.decoder = decoder
        self.device = device
        self._links, self._stage = links, decoder.shard.stage
        self.after_forward: Callable[[Activations, Tensor, Tensor], None] | None = None
        """Given every row's buffers, and the rows' blocks and positions."""
        self.max_rows = tokens
        self.max_logit_rows = max(config.max_num_seqs, MOST_SPECULATIVE_ROWS * config.speculates)
        self._spare_slot = config.max_num_seqs
        # Tokens, slots and positions, and then the sources and targets of recurrent state.
        self._inputs = torch.zeros(5, tokens, dtype=torch.int32, device=device.torch)
        self._starts = self._inputs.new_zeros(config.max_num_seqs + 1)
        self._table_shape = config.max_num_seqs + 1, blocks_for(context)
        self._activations = Activations.allocate(decoder.buffers, decoder.shard, kernels, tokens)
        self._row_inputs = RowInputBuffers(decoder, device, tokens)
        self.adapters = Adapters(decoder, device, tokens)
        outputs = decoder.outputs.total if self._stage.is_last and not decoder.pooler else 0
        self._logits = kernels.empty(self.max_logit_rows, outputs, dtype=torch.float32)
        captures = decoder.group.can_be_captured_by(kernels) and not config.enforce_eager
        sizes = kernels.capture_sizes if captures else ()
        mixed_sizes = kernels.mixed_capture_sizes if captures else ()
        # A step is mixed if some sequence has several tokens in it.
        self._mixed_sizes = sorted({min(size, tokens) for size in mixed_sizes})
        most_tokens = min(tokens, config.max_num_seqs) if mixed_sizes else tokens
        self._sizes = sorted({min(size, most_tokens) for size in sizes})
        self._graphs: dict[_Shape, Callable[[], None]] = {}
        self._logit_graphs: dict[int, Callable[[], None]] = {}  # of the first rows, by their number
        # A CUDA graph is too slow to make during a step. A program costs little more than one run.
        self._captures_on_use = captures and not kernels.captures_pytorch

    @property
    def size_bytes(self) -> int:
        """Its working memory, without the weights and the cache."""
        tables = sum(table.nbytes for table in self.cache.tables.values())
        return tables + self._logits.nbytes + self._activations.size_bytes

    @property
    def block_bytes(self) -> Counter[Pool]:
        return self.cache.block_bytes

    @property
    def is_eager(self) -> bool:
        return not self._graphs

    def allocate_cache(self, sizes: PoolSizes, dtype: torch.dtype) -> None:
        """Make a cache and capture the graphs, which hold its address."""
        self.drop_graphs()
        model = self.decoder.spec, self.decoder.shard, self.decoder.kernels
        self.cache = KVCache(*model, sizes, dtype, self._table_shape)
        self.capture_graphs()

    def capture_graphs(self) -> None:
        self._inputs.zero_()
        self._inputs[1].fill_(self._spare_slot)
        self._inputs[4].fill_(NO_BLOCK)
        self._starts.zero_()
        shapes = [
            _Shape(size, is_mixed, has_adapters)
            for has_adapters in {False, self.decoder.slots is not None}
            for is_mixed, sizes in ((False, self._sizes), (True, self._mixed_sizes))
            for size in sizes
        ]
        for shape in shapes[:1] if self._captures_on_use else shapes:
            if not self._graph(shape):
                self._graphs, self._sizes, self._mixed_sizes = {}, [], []
                return

    def drop_graphs(self) -> None:
        """Call it before leaving the group: NCCL would wait for ever on a graph that exists."""
        self._graphs, self._logit_graphs = {}, {}

    def run(
        self, command: ExecuteModel, history: Tensor | None, image_features: Tensor | None = None
    ) -> Iterator[Tensor]:
        """Yield each group's logits, valid on the leader until the next. Ask for them all.

        A model that pools yields the rows' final states instead, and an earlier stage, nothing.

        Tokens come from the leader's `history`, `[slots, positions]`, where the sampler left
        them, so a step can be planned before its inputs are known.
        """
        self.cache.move(command.moves)
        slots: list[int] = []
        positions: list[int] = []
        starts = [0]
        for span in command.spans:
            slots += [span.slot] * span.length
            positions += range(span.start, span.stop)
            starts.append(len(slots))
            self._add_blocks(span)

        count = len(slots)
        is_mixed = bool(self._mixed_sizes) and count > len(command.spans)
        sizes = self._mixed_sizes if is_mixed else self._sizes
        has_images = any(span.tiles for span in command.spans)
        size = None if has_images else next((size for size in sizes if size >= count), None)
        padding = (size or count) - count
        inputs = self._inputs[:, : count + padding]
        places = [slots + [self._spare_slot] * padding, positions + [0] * padding]
        if STATE in self.cache.sizes:
            places += self._state_blocks(command.spans, padding)
        inputs[1 : 1 + len(places)] = self.device.upload(places)
        self._row_inputs.fill(command.spans, padding)
        self._fill_tokens(inputs[:, :count], command, history)
        self._before_forward(count, padding)
        self.adapters.begin_step(command.spans, padding)
        logit_rows, has_adapters = command.logit_rows, bool(self.adapters.of_rows)
        if command.image_features:
            image_features = self._row_inputs.unpack_features(command.image_features)
        if size:
            if is_mixed:  # the sequences that it has room for, past these, are empty
                captured = self._starts[: size + 1]
                captured.copy_(self.device.upload(starts + [count] * (len(captured) - len(starts))))
            if has_adapters:
                self._embed(self._pass(size, None, has_adapters))
            graph = self._graph(_Shape(size, is_mixed, has_adapters))
            assert graph
            graph()
        else:
            are_alone = count == len(command.spans) and not has_images
            step = self._pass(
                count, None if are_alone else self.device.upload(starts), has_adapters
            )
            if has_images:
                batch, images = self._row_inputs.with_images(
                    step.batch, command.spans, image_features
                )
                step = step._replace(batch=batch, inputs=images)
            self._embed(step)
            needs_all = len(logit_rows) > 1 or logit_rows == [list(range(count))]
            if are_alone or has_images or needs_all or self._needs_every_row:
                self.decoder.forward(*step)
            else:
                wanted = logit_rows[0] if logit_rows else []
                self.decoder.forward(*step, self.device.upload(wanted))
                logit_rows = [list(range(len(rows))) for rows in logit_rows]
        self._after_forward(count, padding, logit_rows)
        if not self._stage.is_last:
            return
        for rows, asked in zip(logit_rows, command.logit_rows, strict=True):
            adapters = [self.adapters.of_rows[row] for row in asked] if has_adapters else None
            yield self._compute_logits(rows, self.device.upload(adapters) if adapters else None)

    @property
    def _needs_every_row(self) -> bool:
        return self.after_forward is not None or not self._stage.is_last

    def _fill_tokens(self, inputs: Tensor, command: ExecuteModel, history: Tensor | None) -> None:
        """Rows that pad the step keep old tokens: any will do."""
        tokens, slots, positions = inputs[:3]
        if command.tokens is not None:
            tokens.copy_(self.device.upload(command.tokens))
            return
        if history is not None:
            tokens.copy_(history[:, self.token_lead :][slots, positions])
        self.decoder.group.broadcast(tokens)

    def _before_forward(self, count: int, padding: int) -> None:
        if self._links and not self._stage.is_first:
            x = self._activations.first(count + padding)
            self._links.receive(self.decoder.passed_on(x), count)

    def _after_forward(self, count: int, padding: int, logit_rows: list[list[int]]) -> None:
        if self._links and not self._stage.is_last:
            x = self._activations.first(count + padding)
            self._links.send(self.decoder.passed_on(x), count)
        if self.after_forward:
            slots, positions = self._inputs[1:3, :count]
            blocks = self.cache.tables[FULL][slots, positions // BLOCK_TOKENS]
            self.after_forward(self._activations.first(count + padding), blocks, positions)

    def _compute_logits(self, rows: list[int], adapters: Tensor | None) -> Tensor:
        decoder, count = self.decoder, len(rows)
        states, logits = self._activations[decoder.stream.normed], self._logits[:count]
        are_first = rows == list(range(count))
        if decoder.pooler:
            return states[:count] if are_first else states.index_select(0, self.device.upload(rows))
        if not are_first:
            decoder.compute_logits(
                states.index_select(0, self.device.upload(rows)), logits, adapters
            )
        elif self._captures_on_use and adapters is None:
            if count not in self._logit_graphs:
                compute = partial(decoder.compute_logits, states[:count], logits)
                self._logit_graphs[count] = decoder.kernels.capture(compute) or compute
            self._logit_graphs[count]()
        else:
            decoder.compute_logits(states[:count], logits, adapters)
        return logits

    def _add_blocks(self, span: Span) -> None:
        for table, (first, blocks) in zip(self.cache.tables.values(), span.tables, strict=False):
            if blocks:
                table[span.slot, first : first + len(blocks)] = self.device.upload(blocks)

    def _state_blocks(self, spans: list[Span], padding: int) -> list[list[int]]:
        """Each row's source and target. Warm-up's spans have none, and keep no state."""
        sources, targets = list[int](), list[int]()
        for span in spans:
            source, written = span.state or (0, {})
            sources += [source] * span.length
            targets += (written.get(at + 1, NO_BLOCK) for at in range(span.start, span.stop))
        return [sources + [0] * padding, targets + [NO_BLOCK] * padding]

    def _graph(self, shape: _Shape) -> Callable[[], None] | None:
        """With adapters it leaves out the embedding, whose work depends on which they are."""
        if shape not in self._graphs:
            starts = self._starts[: shape.tokens + 1] if shape.is_mixed else None
            step = self._pass(shape.tokens, starts, shape.has_adapters)

            def operations() -> None:
                if not shape.has_adapters:
                    self.decoder.embed(*step)
                self.decoder.forward(*step)

            if graph := self.decoder.kernels.capture(operations):
                self._graphs[shape] = graph
        return self._graphs.get(shape)

    def _embed(self, step: _Pass) -> None:
        inputs = step.inputs._replace(adapted_embeddings=self.adapters.adapted_embeddings())
        self.decoder.embed(*step._replace(inputs=inputs))

    def _pass(self, count: int, starts: Tensor | None, has_adapters: bool) -> _Pass:
        """Over the first rows of the buffers."""
        tokens, slots, positions, sources, targets = self._inputs[:, :count]
        adapters, tables = self.adapters.column[:count], self.cache.tables[FULL]
        batch = Batch(slots, positions, tables, starts, None, sources, targets)
        batch, inputs = self._row_inputs.added_to(
            replace(batch, adapters=adapters) if has_adapters else batch
        )
        return _Pass(tokens, batch, self.cache, self._activations.first(count), inputs)
