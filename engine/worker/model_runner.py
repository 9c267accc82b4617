"""Runs the decoder on one rank, over buffers that stay in place from step to step."""

from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from lockstep.engine.config import MOST_SPECULATIVE_ROWS, EngineConfig
from lockstep.engine.devices.device import Device
from lockstep.engine.kv_cache.layout import PoolSizes
from lockstep.engine.kv_cache.spec import FULL, STATE, Pool
from lockstep.engine.model.activations import Activations
from lockstep.engine.model.cache import KVCache
from lockstep.engine.model.decoder import Decoder
from lockstep.engine.scheduling.step import Span
from lockstep.engine.worker.commands import ExecuteModel
from lockstep.engine.worker.row_inputs import RowInputBuffers
from lockstep.kernels.layout import BLOCK_TOKENS, blocks_for
from lockstep.kernels.operands import NO_BLOCK, Batch


class _Shape(NamedTuple):
    tokens: int
    is_mixed: bool


class ModelRunner:
    """Runs forward passes: replayed if one of their size was captured, and otherwise eagerly.

    Rows that pad a step to a captured size sit in a spare slot, which holds a spare block.
    """

    token_lead = 0  # how far a row's token is ahead of its position

    def __init__(
        self, decoder: Decoder, device: Device, config: EngineConfig, context: int
    ) -> None:
        kernels, tokens = decoder.kernels, config.step_tokens
        self.decoder = decoder
        self.device = device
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
        outputs = 0 if decoder.pooler else decoder.outputs.total
        self._logits = torch.empty(self.max_logit_rows, outputs, device=device.torch)
        captures = decoder.group.can_be_captured_by(kernels) and not config.enforce_eager
        sizes = kernels.capture_sizes if captures else ()
        mixed_sizes = kernels.mixed_capture_sizes if captures else ()
        # A step is mixed if some sequence has several tokens in it.
        self._mixed_sizes = sorted({min(size, tokens) for size in mixed_sizes})
        most_tokens = min(tokens, config.max_num_seqs) if mixed_sizes else tokens
        self._sizes = sorted({min(size, most_tokens) for size in sizes})
        self._graphs: dict[_Shape, Callable[[], None]] = {}
        # Of the first rows, by their number. A CUDA graph is too slow to make during a step.
        self._logit_graphs: dict[int, Callable[[], None]] = {}
        self._captures_logits = captures and not kernels.captures_pytorch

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
        decoder, self._graphs = self.decoder, {}
        model = decoder.spec, decoder.shard, decoder.kernels
        self.cache = KVCache(*model, sizes, dtype, self._table_shape)
        self._inputs.zero_()
        self._inputs[1].fill_(self._spare_slot)
        self._inputs[4].fill_(NO_BLOCK)
        self._starts.zero_()
        shapes = [_Shape(size, False) for size in self._sizes]
        for shape in shapes + [_Shape(size, True) for size in self._mixed_sizes]:
            starts = self._starts[: shape.tokens + 1] if shape.is_mixed else None
            if not (graph := decoder.kernels.capture(self._forward(shape.tokens, starts))):
                self._graphs, self._sizes, self._mixed_sizes = {}, [], []
                return
            self._graphs[shape] = graph

    def drop_graphs(self) -> None:
        """Call it before leaving the group: NCCL would wait for ever on a graph that exists."""
        self._graphs = {}

    def run(
        self, command: ExecuteModel, history: Tensor | None, image_features: Tensor | None = None
    ) -> Iterator[Tensor]:
        """Yield each group's logits, valid on the leader until the next. Ask for them all.

        A model that pools yields the rows' final states instead.

        Tokens come from the leader's `history`, `[slots, positions]`, where the sampler left
        them, so a step can be planned before its inputs are known.
        """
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
        tokens = inputs[0, :count]  # padding keeps old tokens: any will do
        if history is not None:
            tokens.copy_(history[:, self.token_lead :][inputs[1, :count], inputs[2, :count]])
        self.decoder.group.broadcast(tokens)
        self._before_forward(count, padding)
        logit_rows = command.logit_rows
        if size:
            if is_mixed:  # the sequences that it has room for, past these, are empty
                captured = self._starts[: size + 1]
                captured.copy_(self.device.upload(starts + [count] * (len(captured) - len(starts))))
            self._graphs[_Shape(size, is_mixed)]()
        elif has_images:
            tokens, batch = self._batch(count, self.device.upload(starts))
            batch, images = self._row_inputs.with_images(batch, command.spans, image_features)
            self.decoder.forward(
                tokens, batch, self.cache, self._activations.first(count), None, images
            )
        elif count == len(command.spans):
            self._forward(count)()
        elif len(logit_rows) > 1 or logit_rows == [list(range(count))] or self._needs_every_row:
            self._forward(count, self.device.upload(starts))()
        else:
            wanted = logit_rows[0] if logit_rows else []
            self._forward(count, self.device.upload(starts), self.device.upload(wanted))()
            logit_rows = [list(range(len(rows))) for rows in logit_rows]
        self._after_forward(count, padding, logit_rows)
        yield from map(self._compute_logits, logit_rows)

    @property
    def _needs_every_row(self) -> bool:
        return self.after_forward is not None

    def _before_forward(self, count: int, padding: int) -> None:
        pass

    def _after_forward(self, count: int, padding: int, logit_rows: list[list[int]]) -> None:
        if self.after_forward:
            slots, positions = self._inputs[1:3, :count]
            blocks = self.cache.tables[FULL][slots, positions // BLOCK_TOKENS]
            self.after_forward(self._activations.first(count + padding), blocks, positions)

    def _compute_logits(self, rows: list[int]) -> Tensor:
        decoder, count = self.decoder, len(rows)
        states, logits = self._activations[decoder.stream.normed], self._logits[:count]
        are_first = rows == list(range(count))
        if decoder.pooler:
            return states[:count] if are_first else states.index_select(0, self.device.upload(rows))
        if not are_first:
            decoder.compute_logits(states.index_select(0, self.device.upload(rows)), logits)
        elif self._captures_logits:
            if count not in self._logit_graphs:
                compute = partial(decoder.compute_logits, states[:count], logits)
                self._logit_graphs[count] = decoder.kernels.capture(compute) or compute
            self._logit_graphs[count]()
        else:
            decoder.compute_logits(states[:count], logits)
        return logits

    def _add_blocks(self, span: Span) -> None:
        """Call in the spans' order: a later span may be given the block that this one copies."""
        for (pool, table), (first, blocks, copied) in zip(
            self.cache.tables.items(), span.tables, strict=False
        ):
            if blocks:
                table[span.slot, first : first + len(blocks)] = self.device.upload(blocks)
            if copied is not None:
                self.cache.copy_block(pool, copied, blocks[span.start // BLOCK_TOKENS - first])

    def _state_blocks(self, spans: list[Span], padding: int) -> list[list[int]]:
        """Each row's source and target. Warm-up's spans have none, and keep no state."""
        sources, targets = list[int](), list[int]()
        for span in spans:
            source, written = span.state or (0, {})
            sources += [source] * span.length
            targets += (written.get(at + 1, NO_BLOCK) for at in range(span.start, span.stop))
        return [sources + [0] * padding, targets + [NO_BLOCK] * padding]

    def _forward(
        self, count: int, starts: Tensor | None = None, wanted: Tensor | None = None
    ) -> Callable[[], None]:
        tokens, batch = self._batch(count, starts)
        batch, inputs = self._row_inputs.added_to(batch)
        x = self._activations.first(count)
        return partial(self.decoder.forward, tokens, batch, self.cache, x, wanted, inputs)

    def _batch(self, count: int, starts: Tensor | None) -> tuple[Tensor, Batch]:
        """The first rows' tokens, and their batch."""
        tokens, slots, positions, sources, targets = self._inputs[:, :count]
        tables = self.cache.tables[FULL]
        return tokens, Batch(slots, positions, tables, starts, None, sources, targets)
