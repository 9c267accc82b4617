"""The adapters that a rank knows, and which of them each of its slots holds."""

from collections import defaultdict

import torch
from torch import Tensor

from lockstep.engine.checkpoint.peft import Adapter
from lockstep.engine.devices.device import Device
from lockstep.engine.model.decoder import Decoder
from lockstep.engine.scheduling.step import Span
from lockstep.kernels.operands import NO_ADAPTER


class Adapters:
    """Swaps adapters into slots as steps name them. The rest wait in their mapped files."""

    def __init__(self, decoder: Decoder, device: Device, rows: int) -> None:
        self.known: dict[str, Adapter] = {}  # by digest. Another thread adds to it
        self.of_rows: list[int] = []  # in this step, if any row has an adapter
        self.column = torch.full((rows,), NO_ADAPTER, dtype=torch.int32, device=device.torch)
        self._decoder, self._device = decoder, device
        self._in_slots: dict[int, str] = {}

    def forget_slots(self) -> None:
        self._in_slots.clear()

    def begin_step(self, spans: list[Span], padding: int) -> None:
        self.of_rows = []
        if not (slots := self._decoder.slots) or not any(span.adapter for span in spans):
            return
        for span in spans:
            slot, digest = span.adapter or (NO_ADAPTER, "")
            if digest and self._in_slots.get(slot) != digest:
                slots.fill(slot, self.known[digest])
                self._in_slots[slot] = digest
            self.of_rows += [slot] * span.length
        padded = self.of_rows + [NO_ADAPTER] * padding
        self.column[: len(padded)] = self._device.upload(padded)

    def adapted_embeddings(self) -> tuple[tuple[int, int, Tensor], ...]:
        """As `RowInputs` has them."""
        rows, name = defaultdict(list), self._decoder.spec.embedding.name
        for row, slot in enumerate(self.of_rows):
            rows[slot].append(row)
        rows.pop(NO_ADAPTER, None)
        return tuple(
            (slot, len(factors.a), self._device.upload(own, torch.int64))
            for slot, own in rows.items()
            if (factors := self.known[self._in_slots[slot]].modules.get(name))
        )
