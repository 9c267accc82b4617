"""Encodes a picture's tiles as rows of the language model's stream. Only the leader has one.

Each tile is a sequence of its own, and its patches are ordered so that a token's lie together.
"""

import math
from collections.abc import Generator
from dataclasses import replace
from functools import reduce

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import pad

from lockstep.engine.devices.device import Device
from lockstep.engine.distributed.group import RankGroup
from lockstep.engine.distributed.shard import WHOLE
from lockstep.engine.families.spec import ProjectorSpec, VisionSpec
from lockstep.engine.loading.loader import WeightLoader
from lockstep.engine.loading.reader import refuse_leftovers
from lockstep.engine.model.activations import Activations, Buffer
from lockstep.engine.model.layers.block import ForwardPass, RowInputs
from lockstep.engine.model.linear import Linear
from lockstep.engine.model.residual import ResidualStream, Sublayer
from lockstep.kernels.layout import blocks_for
from lockstep.kernels.operands import Batch

_INPUT_ALIGNMENT = 64  # of a patch's values, which zeros pad


class _Projector:
    def __init__(self, spec: ProjectorSpec, loader: WeightLoader, patches: int) -> None:
        self.spec, self._kernels, self._patches = spec, loader.kernels, patches
        self._norm = spec.merged_norm and loader.norm(spec.merged_norm, spec.linears[0].inputs)
        self._linears = [Linear(each, loader) for each in spec.linears]

    def __call__(self, states: Tensor) -> Tensor:
        squares: Tensor = states.unflatten(0, (-1, self._patches))
        if self.spec.averages:
            x = (reduce(torch.add, squares.float().unbind(1)) / self._patches).to(states.dtype)
        else:
            x = squares.flatten(1)
        if self._norm:
            merged, x = x, torch.empty_like(x)
            self._kernels.norm(merged, self._norm, x)
        for linear in self._linears:
            x = linear(x)
        return x.to(states.dtype)


class VisionTower:
    def __init__(self, spec: VisionSpec, loader: WeightLoader, device: Device, rows: int) -> None:
        """It works on about so many `rows` at a time, so that steps can run in between."""
        tower, self.spec, self._device = spec.tower, spec, device
        self._kernels, self._stream = loader.kernels, ResidualStream(tower, WHOLE)
        square = spec.processor.merge_size**2
        self._chunk_rows = -(-rows // square) * square
        self.load(loader)

    def load(self, loader: WeightLoader) -> None:
        spec, tower, square = self.spec, self.spec.tower, self.spec.processor.merge_size**2
        self._load_embeddings(loader)
        self._layers = [
            Sublayer.load_layer(layer, loader.at(layer=number))
            for number, layer in enumerate(tower.layers)
        ]
        self._final_norm = loader.norm(tower.final_norm)
        self._projectors = [_Projector(each, loader, square) for each in spec.projectors]
        refuse_leftovers([loader.reader.leftovers(("position_ids",))])
        owners = self._stream, *(each.block for each in self._layers[0])
        attributes = (value for owner in owners for value in vars(owner).values())
        self._buffers = [each for each in attributes if isinstance(each, Buffer)]

    def encode(self, pixels: NDArray[np.uint8]) -> Generator[bool, None, Tensor]:
        """From `[height, width, 3]` to `[projectors, tokens, width]`, yielding after each chunk."""
        kernels, size = self._kernels, self.spec.processor.patch_size
        grid = len(pixels) // size, pixels.shape[1] // size
        places = self._places(*grid)
        x = Activations.allocate(self._buffers, WHOLE, kernels, len(places))
        block_shape = kernels.cache_block_shape(self.spec.tower.attention[0].heads(WHOLE))
        cache = [x[self._stream.normed].new_empty(blocks_for(len(places)), *block_shape)]
        steps = []
        for start in range(0, len(places), self._chunk_rows):
            chunk = range(start, min(start + self._chunk_rows, len(places)))
            steps.append(self._pass(x, chunk, places))
            self._embed(steps[-1], pixels, places[start : chunk.stop], grid)
            yield True

        features: list[list[Tensor]] = [[] for _ in self._projectors]
        for number, layer in enumerate(self._layers):
            for sublayer in layer:
                for step in steps:
                    kernels.norm(step.hidden.whole, sublayer.norm, step.normed)
                    sublayer.block.write_cache(step, cache)
                    yield True
                for step in steps:
                    sublayer.block.forward(step, cache).write(step, step.hidden.whole, adds=True)
                    yield True
            for place, projector in enumerate(self._projectors):
                for step in steps if projector.spec.layer == number else ():
                    kernels.norm(
                        step.hidden.whole, None if place else self._final_norm, step.normed
                    )
                    features[place].append(projector(step.normed))
                    yield True
        return torch.stack([torch.cat(chunks) for chunks in features])

    def _load_embeddings(self, loader: WeightLoader) -> None:
        tower, reader, size = self.spec.tower, loader.reader, self.spec.processor.patch_size
        frames = [self.spec.frames] if tower.attention[0].rope else []  # its convolution is 3-D
        shape = tower.hidden_size, 3, *frames, size, size
        weights = reader.tensor(tower.embedding, "weight", shape, dtype=reader.dtype).flatten(1)
        self._padding = -weights.shape[1] % _INPUT_ALIGNMENT
        packed = self._kernels.pack([pad(weights, (0, self._padding))])
        self._patch_weights = replace(packed, bias=loader.bias(tower.embedding, tower.hidden_size))
        assert tower.position_embedding
        side = math.isqrt(tower.positions)
        table = reader.tensor(tower.position_embedding, "weight", (side**2, tower.hidden_size))
        self._positions = table.to(self._kernels.device, torch.float32, copy=True).view(
            side, side, -1
        )

    def _places(self, rows: int, columns: int) -> NDArray[np.int64]:
        """`[patches, 2]`: each one's row and column."""
        merge = self.spec.processor.merge_size
        squares = np.indices((rows, columns)).reshape(2, rows // merge, merge, -1, merge)
        return squares.transpose(1, 3, 2, 4, 0).reshape(-1, 2)

    def _pass(self, x: Activations, chunk: range, places: NDArray[np.int64]) -> ForwardPass:
        upload, x = self._device.upload, x.rows(chunk)
        positions = upload(chunk)
        batch = Batch(
            slots=torch.zeros_like(positions),
            positions=positions,
            block_tables=upload(range(blocks_for(len(places))))[None],
            starts=upload([0, len(chunk)]),
            last_keys=torch.full_like(positions, len(places) - 1),
            rope_positions=upload(range(len(chunk))),
        )
        head_size = self.spec.tower.attention[0].head_size
        axes = np.arange(head_size) * 4 // head_size % 2
        inputs = RowInputs(rope_places=upload(places[chunk.start : chunk.stop, axes], torch.int64))
        streams = x.sharded(self._stream.hidden), x[self._stream.normed]
        return ForwardPass(
            self._kernels, RankGroup(), WHOLE, positions, batch, {}, x, *streams, inputs
        )

    def _embed(
        self,
        step: ForwardPass,
        pixels: NDArray[np.uint8],
        places: NDArray[np.int64],
        grid: tuple[int, int],
    ) -> None:
        processor, hidden, (rows, columns) = self.spec.processor, step.hidden.whole, grid
        size = processor.patch_size
        cut = pixels[: rows * size, : columns * size].reshape(rows, size, columns, size, 3)
        patches = cut[places[:, 0], :, places[:, 1]] * processor.rescale_factor
        patches = ((patches - processor.image_mean) / processor.image_std).transpose(0, 3, 1, 2)
        values = patches[:, :, None].repeat(self.spec.frames, axis=2).reshape(len(places), -1)
        values = np.pad(values.astype(np.float32), ((0, 0), (0, self._padding)))
        hidden.copy_(self._position_rows(places, grid))
        inputs = self._device.upload(values, hidden.dtype)
        self._kernels.add_linear(inputs, self._patch_weights, hidden)

    def _position_rows(self, places: NDArray[np.int64], grid: tuple[int, int]) -> Tensor:
        """The table, stretched bilinearly to the grid, with their corners aligned."""
        last = len(self._positions) - 1
        exact = places * last / np.maximum(np.array(grid) - 1, 1)
        low = self._device.upload(exact.astype(np.int64), torch.int64)
        (top, left), (bottom, right) = low.T, (low + 1).clamp(max=last).T
        down, across = self._device.upload(exact % 1, torch.float32).T[:, :, None]
        upper, lower = (
            self._positions[row, left] * (1 - across) + self._positions[row, right] * across
            for row in (top, bottom)
        )
        rows: Tensor = upper * (1 - down) + lower * down
        return rows
