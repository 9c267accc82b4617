"""Runs the decoder on one rank, over buffers that stay in place from step to step."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from lockstep.engine.config import EngineConfig
from lockstep.engine.devices.device import Device
from lockstep.engine.model.activations import Activations
from lockstep.engine.model.decoder import Cache, Decoder
from lockstep.engine.scheduling.step import Span
from lockstep.engine.speculation.planning import MOST_ROWS
from lockstep.kernels.interface import Batch
from lockstep.kernels.layout import BLOCK_TOKENS, blocks_for


@dataclass(frozen=True)
class Work:
    """A step as every rank sees it. Its rows are the spans' positions, end to end."""

    spans: list[Span]
    projections: list[list[int]]  # groups of rows whose logits are wanted


class _Shape(NamedTuple):
    tokens: int
    is_mixed: bool


class ModelRunner:
    """Rows that pad a step to a recorded size sit in a spare slot, which holds a spare block."""

    def __init__(
        self, decoder: Decoder, device: Device, config: EngineConfig, context: int
    ) -> None:
        self.decoder = decoder
        self.device = device
        self.cache = Cache(torch.empty(0), torch.empty(0))
        self.max_rows = config.step_tokens
        self.max_logit_rows = max(config.max_num_seqs, MOST_ROWS if config.speculates else 0)
        self._spare_slot = config.max_num_seqs

        spec, tokens = decoder.spec, config.step_tokens
        self._inputs = torch.zeros(3, tokens, dtype=torch.int32, device=device.torch)
        self._starts = self._inputs.new_zeros(config.max_num_seqs + 1)
        self._block_tables = self._inputs.new_zeros(config.max_num_seqs + 1, blocks_for(context))
        self._activations = Activations.allocate(spec, decoder.shard, decoder.kernels, tokens)
        self._logits = torch.empty(self.max_logit_rows, spec.vocabulary_size, device=device.torch)

        kernels = decoder.kernels
        records = decoder.group.can_be_captured_by(kernels) and not config.enforce_eager
        sizes = kernels.capture_sizes if records else ()
        mixed_sizes = kernels.mixed_capture_sizes if records else ()
        # A step is mixed if some sequence has several tokens in it.
        self._mixed_sizes = sorted({min(size, tokens) for size in mixed_sizes})
        most_tokens = min(tokens, config.max_num_seqs) if mixed_sizes else tokens
        self._sizes = sorted({min(size, most_tokens) for size in sizes})
        self._graphs: dict[_Shape, Callable[[], None]] = {}
        # Of the first rows, by their number. A graph is too slow to make in the middle of a step.
        self._projections: dict[int, Callable[[], None]] = {}
        self._captures_projections = records and not kernels.captures_pytorch

    @property
    def size_bytes(self) -> int:
        return self._block_tables.nbytes + self._logits.nbytes + self._activations.size_bytes

    @property
    def cache_bytes(self) -> int:
        return sum(part.nbytes for part in self.cache)

    def allocate_cache(self, blocks: int, dtype: torch.dtype) -> None:
        """Recordings hold the cache's address, so they are made again with it."""
        decoder = self.decoder
        self._graphs = {}
        spec, kernels = decoder.spec, decoder.kernels
        empty = partial(kernels.empty, spec.layers, blocks + 1)
        self.cache = Cache(
            empty(*kernels.cache_block_shape(decoder.shard.heads, dtype), dtype=dtype),
            empty(2 * sum(spec.filter_widths), dtype=kernels.activation_type),
        )
        self._block_tables.fill_(blocks)
        self._inputs.zero_()
        self._inputs[1].fill_(self._spare_slot)
        self._starts.zero_()
        for size in self._sizes:
            self._graphs[_Shape(size, False)] = kernels.capture(self._forward(size))
        for size in self._mixed_sizes:
            forward = self._forward(size, self._starts[: size + 1])
            self._graphs[_Shape(size, True)] = kernels.capture(forward)

    def leave_group(self) -> None:
        self._graphs = {}  # NCCL would wait for ever on a graph that still exists
        self.decoder.group.leave()

    def run(self, work: Work, history: Tensor | None) -> Iterator[Tensor]:
        """Yield each projection's logits, valid on the leader until the next. Ask for them all.

        Tokens come from the leader's `history`, `[slots, positions]`, where the sampler left
        them, so a step can be planned before its inputs are known.
        """
        slots: list[int] = []
        positions: list[int] = []
        starts = [0]
        for span in work.spans:
            slots += [span.slot] * (span.stop - span.start)
            positions += range(span.start, span.stop)
            starts.append(len(slots))
            if span.new_blocks:
                self._add_blocks(span)

        count = len(slots)
        is_mixed = bool(self._mixed_sizes) and count > len(work.spans)
        sizes = self._mixed_sizes if is_mixed else self._sizes
        size = next((size for size in sizes if size >= count), None)
        padding = (size or count) - count
        inputs = self._inputs[:, : count + padding]
        inputs[1:] = self.device.upload(
            [slots + [self._spare_slot] * padding, positions + [0] * padding]
        )
        tokens = inputs[0, :count]  # padding keeps old tokens: any will do
        if history is not None:
            tokens.copy_(history[inputs[1, :count], inputs[2, :count]])
        self.decoder.group.broadcast(tokens)
        projections = work.projections
        if size:
            if is_mixed:  # the sequences that it has room for, past these, are empty
                recorded = self._starts[: size + 1]
                recorded.copy_(self.device.upload(starts + [count] * (len(recorded) - len(starts))))
            self._graphs[_Shape(size, is_mixed)]()
        elif count == len(work.spans):
            self._forward(count)()
        elif len(projections) > 1:
            self._forward(count, self.device.upload(starts))()
        else:
            wanted = projections[0] if projections else []
            self._forward(count, self.device.upload(starts), self.device.upload(wanted))()
            projections = [list(range(len(rows))) for rows in projections]
        yield from map(self._project, projections)

    def _project(self, rows: list[int]) -> Tensor:
        states, logits = self._activations.normed, self._logits[: len(rows)]
        if rows != list(range(len(rows))):
            self.decoder.project(states.index_select(0, self.device.upload(rows)), logits)
        elif self._captures_projections:
            if len(rows) not in self._projections:
                project = partial(self.decoder.project, states[: len(rows)], logits)
                self._projections[len(rows)] = self.decoder.kernels.capture(project)
            self._projections[len(rows)]()
        else:
            self.decoder.project(states[: len(rows)], logits)
        return logits

    def _add_blocks(self, span: Span) -> None:
        """Call in the spans' order: a later span may be given the block that this one copies."""
        entries = slice(span.first_new_block, span.first_new_block + len(span.new_blocks))
        self._block_tables[span.slot, entries] = self.device.upload(span.new_blocks)
        if span.copied_block is not None:
            block = span.new_blocks[span.start // BLOCK_TOKENS - span.first_new_block]
            for part in self.cache:
                part[:, block] = part[:, span.copied_block]

    def _forward(
        self, count: int, starts: Tensor | None = None, wanted: Tensor | None = None
    ) -> Callable[[], None]:
        tokens, slots, positions = self._inputs[:, :count]
        batch = Batch(slots, positions, self._block_tables, starts)
        return partial(
            self.decoder.forward, tokens, batch, self.cache, self._activations.first(count), wanted
        )
