"""Runs the decoder on one rank, over buffers that stay in place from step to step."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import lru_cache, partial

import torch
from torch import Tensor

from lockstep.engine.config import EngineConfig
from lockstep.engine.model.decoder import Decoder
from lockstep.engine.scheduling.step import Span
from lockstep.kernels.interface import Batch
from lockstep.kernels.layout import blocks_for

_RECORDINGS_KEPT = 128


@dataclass(frozen=True)
class Work:
    """A step as every rank sees it. Its rows are the spans' positions, end to end."""

    spans: list[Span]
    projections: list[list[int]]  # groups of rows whose logits are wanted


class Runner:
    def __init__(self, decoder: Decoder, config: EngineConfig, max_model_len: int) -> None:
        self.decoder = decoder
        self.cache = torch.empty(0)  # [layers, blocks, ...], sized once all else is allocated
        self.max_logit_rows = config.max_num_seqs

        spec, device = decoder.spec, decoder.kernels.device
        tokens, seats = config.max_num_batched_tokens, config.max_num_seqs
        self._inputs = torch.zeros(3, tokens, dtype=torch.int32, device=device)
        self._block_tables = self._inputs.new_zeros(seats, blocks_for(max_model_len))
        self._activations = decoder.allocate(tokens)
        self._states = torch.empty(self.max_logit_rows, spec.hidden_size, device=device)
        self._logits = torch.empty(self.max_logit_rows, spec.vocabulary_size, device=device)
        self._forward_for = lru_cache(_RECORDINGS_KEPT)(self._record_forward)
        self._projection_for = lru_cache(_RECORDINGS_KEPT)(self._record_projection)

    @property
    def size_bytes(self) -> int:
        buffers = [
            self._block_tables,
            self._states,
            self._logits,
            *vars(self._activations).values(),
        ]
        return sum(buffer.nbytes for buffer in buffers)

    def run(self, work: Work, history: Tensor | None) -> Iterator[Tensor]:
        """Yield the logits of each projection, valid until the next. Every rank must ask for all.

        Tokens come from the leader's `history`, `[seats, positions]`, where the sampler left
        them, so a step can be planned before its inputs are known.
        """
        count = self._place(work.spans)
        tokens, seats, positions = self._inputs[:, :count]
        if history is not None:
            tokens.copy_(history[seats, positions])
        self.decoder.group.share(tokens)
        self._forward_for(count)()

        for rows in work.projections:
            states = self._states[: len(rows)]
            torch.index_select(self._activations.hidden, 0, self._integers(rows), out=states)
            self._projection_for(len(rows))()
            yield self._logits[: len(rows)]

    def _place(self, spans: list[Span]) -> int:
        seats: list[int] = []
        positions: list[int] = []
        for span in spans:
            seats += [span.seat] * (span.stop - span.start)
            positions += range(span.start, span.stop)
            if span.new_blocks:
                entries = slice(span.first_new_block, span.first_new_block + len(span.new_blocks))
                self._block_tables[span.seat, entries] = self._integers(span.new_blocks)
        self._inputs[1:, : len(seats)] = self._integers(seats + positions).view(2, -1)
        return len(seats)

    def _integers(self, values: list[int]) -> Tensor:
        return torch.tensor(values, dtype=torch.int32, device=self._inputs.device)

    def _record_forward(self, count: int) -> Callable[[], None]:
        tokens, seats, positions = self._inputs[:, :count]
        batch = Batch(seats, positions, self._block_tables)
        activations = self._activations.first(count)
        return self._record(partial(self.decoder.forward, tokens, batch, self.cache, activations))

    def _record_projection(self, rows: int) -> Callable[[], None]:
        return self._record(partial(self.decoder.project, self._states[:rows], self._logits[:rows]))

    def _record(self, operations: Callable[[], None]) -> Callable[[], None]:
        can_record = self.decoder.group.can_be_recorded
        return self.decoder.kernels.record(operations) if can_record else operations
