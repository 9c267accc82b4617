"""What encoders and models with images are told of each row, beside its token and position."""

from dataclasses import replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from lockstep.engine.devices.device import Device
from lockstep.engine.model.decoder import Decoder
from lockstep.engine.model.layers.block import NO_ROW_INPUTS, RowInputs
from lockstep.engine.scheduling.step import Span
from lockstep.kernels.operands import Batch


class RowInputBuffers:
    """Those that a captured step reads stay in place. A step with images is never captured."""

    def __init__(self, decoder: Decoder, device: Device, rows: int) -> None:
        self._decoder, self._device, vision = decoder, device, decoder.spec.vision
        self._is_encoder = decoder.spec.is_bidirectional
        self._mrope_section = vision.mrope_section if vision else ()
        self._columns = torch.zeros(3, rows, dtype=torch.int32, device=device.torch)

    def fill(self, spans: list[Span], padding: int) -> None:
        if not (self._is_encoder or self._mrope_section):
            return
        last_keys, types, rope_positions = list[int](), list[int](), list[int]()
        for span in spans:
            has_second = span.second_segment and self._decoder.spec.token_types > 1
            firsts = span.second_segment if has_second else span.length
            last_keys += [span.stop - 1] * span.length
            types += [0] * firsts + [1] * (span.length - firsts)
            rope_positions += range(span.start - span.rope_shift, span.stop - span.rope_shift)
        columns = [each + [0] * padding for each in (last_keys, types, rope_positions)]
        self._columns[:, : len(columns[0])] = self._device.upload(columns)

    def added_to(self, batch: Batch) -> tuple[Batch, RowInputs]:
        if not (self._is_encoder or self._mrope_section):
            return batch, NO_ROW_INPUTS
        last_keys, types, rope_positions = self._columns[:, : len(batch.slots)]
        if self._is_encoder:
            return replace(batch, last_keys=last_keys), RowInputs(token_types=types)
        return replace(batch, rope_positions=rope_positions), NO_ROW_INPUTS

    def unpack_features(self, content: bytes) -> Tensor:
        spec, dtype = self._decoder.spec, self._decoder.kernels.activation_type
        assert spec.vision
        features = torch.frombuffer(bytearray(content), dtype=dtype)
        return features.view(len(spec.vision.projectors), -1, spec.hidden_size)

    def with_images(
        self, batch: Batch, spans: list[Span], features: Tensor | None
    ) -> tuple[Batch, RowInputs]:
        """Only a stage's first rank has the `features`, which the others then get."""
        decoder, upload, vision = self._decoder, self._device.upload, self._decoder.spec.vision
        assert vision
        is_image, last_keys, places = map(np.concatenate, zip(*map(_layout, spans), strict=True))
        rows = np.flatnonzero(is_image)
        shape = len(vision.projectors), len(rows), decoder.spec.hidden_size
        shared = torch.zeros(
            shape, dtype=decoder.kernels.activation_type, device=self._device.torch
        )
        if features is not None:
            shared.copy_(features)
        decoder.group.all_reduce(shared.flatten(0, 1))  # exact: the other ranks add zeros
        inputs = RowInputs(image_rows=upload(rows, torch.int64), image_features=shared)
        if vision.are_tokens_bidirectional:
            batch = replace(batch, last_keys=upload(last_keys))
        if self._mrope_section:
            axes = _mrope_axes(self._mrope_section, decoder.spec.attention[0].head_size)
            inputs = inputs._replace(rope_places=upload(places[:, axes], torch.int64))
            batch = replace(batch, rope_positions=upload(range(len(places))))
        return batch, inputs


def _layout(span: Span) -> tuple[NDArray[np.bool_], NDArray[np.int64], NDArray[np.int64]]:
    """For each row: whether it is an image's, the end of its tile, and its time, row and column."""
    positions, shift = np.arange(span.start, span.stop), span.rope_shift
    is_image, last_keys = np.zeros(span.length, bool), positions.copy()
    places = np.stack([positions - shift] * 3, axis=1)
    for tile in span.tiles:
        inside = (tile.start <= positions) & (positions < tile.stop)
        row, column = np.divmod(positions[inside] - tile.start, tile.columns)
        is_image[inside], last_keys[inside] = True, tile.stop - 1
        places[inside] = tile.start - shift + np.stack([0 * row, row, column], axis=1)
        places[positions >= tile.stop] -= tile.rope_saving
        shift += tile.rope_saving
    return is_image, last_keys, places


def _mrope_axes(section: tuple[int, ...], head_size: int) -> NDArray[np.int64]:
    """Which coordinate each channel follows. Pairs take turns, and those left over follow time."""
    pairs = np.arange(head_size // 2)
    axes = np.where(pairs < 3 * np.array(section)[pairs % 3], pairs % 3, 0)
    return np.tile(axes, 2)
