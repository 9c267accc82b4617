"""Matrix multiplication, for dense layers and for experts.

The inputs are cut into at most four segments, by their number alone. Tensor cores sum a segment
from first to last, and the segments are added in order. A small matmul gives each segment to a
program of its own (split-K), to fill the device; a large one walks them in turn. The bits are the
same, whatever the tile and however it is loaded.

The weights are the left operand in every tile. With 64 or more of their rows in each, one row of
inputs runs on the same instruction as thousands. Quantised weights are widened to the inputs' type
on their way there.
"""

from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch
import triton
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from lockstep.kernels.cuda.hardware import Hardware
from lockstep.kernels.cuda.launch import Launch
from lockstep.kernels.cuda.matmul_kernels import MOST_SEGMENTS, matmul, persistent_matmul
from lockstep.kernels.cuda.primitives import share_of, strides_of
from lockstep.kernels.cuda.quantised import inputs_of, scales_of, scheme_of
from lockstep.kernels.layout import Activation
from lockstep.kernels.operands import ExpertGroups, Matrix

_SEGMENT_UNIT = 256  # a multiple of every tile's depth
_MOST_SPLIT_TILES = 1024
_WORKSPACE_FLOATS = 2**24
_TMA_ALIGNMENT_BYTES = 16


@dataclass(frozen=True)
class Epilogue:
    mode: Literal["store", "add", "gate"]  # when gated, gate and up rows alternate
    activation: Activation = "none"


class Tile(NamedTuple):
    """How a matmul is cut and run. Every field may be tuned: none changes the order of a sum."""

    rows: int
    outputs: int
    depth: int
    warps: int
    stages: int
    split_waves: float  # split-K is used up to this many tiles for each multiprocessor
    tma: bool = False
    persistent: bool = False  # where TMA loads both operands


# By rows. Sixteen cost no more than one, and are bound by memory, which `cp.async` saturates.
_TILES = (
    Tile(rows=16, outputs=64, depth=128, warps=4, stages=4, split_waves=4),
    Tile(rows=64, outputs=64, depth=64, warps=4, stages=5, split_waves=2),
    Tile(rows=128, outputs=128, depth=64, warps=8, stages=3, split_waves=0.5),
)
_TMA_TILES = (
    _TILES[0],
    _TILES[1]._replace(tma=True),
    _TILES[2]._replace(tma=True, persistent=True, stages=4),
)


class Matmuls:
    """Makes matmul launches. It owns the workspace of split-K, which stays in place for graphs."""

    def __init__(self, device: torch.device, hardware: Hardware) -> None:
        self._tiles = _TMA_TILES if hardware.has_tma else _TILES
        self._multiprocessors = hardware.multiprocessors
        self._partials = torch.empty(_WORKSPACE_FLOATS, device=device)
        self._arrivals = torch.zeros(_MOST_SPLIT_TILES, dtype=torch.int32, device=device)

    def tile_for(self, rows: int, experts: int = 1) -> Tile:
        """The least tile that is tall enough for an average expert's part of `rows`."""
        return next((tile for tile in self._tiles if rows <= tile.rows * experts), self._tiles[-1])

    def launch(
        self,
        x: Tensor,
        weights: Matrix,
        epilogue: Epilogue,
        out: Tensor,
        groups: ExpertGroups | None = None,
    ) -> Launch:
        """A matmul's launch. With `groups`, one serves every expert, and only tiles with a row."""
        rows, outputs, depth = len(out), weights.data.shape[-2], inputs_of(weights)
        experts = len(weights.data) if groups else 1
        tile = self.tile_for(rows, experts)
        if groups and weights.scaling and not tile.tma:  # a wider tile would spill registers
            tile = tile._replace(outputs=64)
        if weights.scaling:  # the registers hold only so many of a row's scales
            tile = tile._replace(depth=min(tile.depth, 4 * weights.scaling.scheme.group_size))
        # At most: each expert may leave one tile part-filled.
        row_tiles = min(rows, triton.cdiv(rows, tile.rows) + experts - 1)
        tiles = row_tiles * triton.cdiv(outputs, tile.outputs)
        segment = max(2, triton.cdiv(depth, MOST_SEGMENTS * _SEGMENT_UNIT)) * _SEGMENT_UNIT
        segments = triton.cdiv(depth, segment)
        splits = segments > 1 and self._splits(tile, tiles)

        # TMA can neither gather rows nor read a tile that lies in two ranks' parts.
        share = share_of(x)
        is_tiled = not groups and (share is None or share % tile.depth == depth % tile.depth == 0)
        x_tiles = _descriptor(x, tile.rows, tile) if is_tiled else None
        weight_tiles = None if weights.scaling else _descriptor(weights.data, tile.outputs, tile)

        common = (weights.bias, out, out.stride(0), rows, outputs, depth, segment)
        constants = {
            "SHARE": share,
            "MODE": epilogue.mode,
            "ACTIVATION": epilogue.activation,
            "TILE_ROWS": tile.rows,
            "TILE_OUTPUTS": tile.outputs,
            "TILE_DEPTH": tile.depth,
            "num_warps": tile.warps,
            "num_stages": tile.stages,
        }
        if tile.persistent and x_tiles and weight_tiles and not splits:
            grid = (min(tiles, self._multiprocessors),)
            return Launch(persistent_matmul, grid, (x_tiles, weight_tiles, *common), constants)
        return Launch(
            matmul,
            (tiles, segments if splits else 1),
            (
                *(x, x_tiles, weights.data, weight_tiles, scales_of(weights)),
                *(groups or (None, None, None)),
                *((self._partials, self._arrivals) if splits else (None, None)),
                *(experts, *strides_of(x), weights.data.stride(-2)),
                *common,
            ),
            constants
            | scheme_of(weights)
            | {
                "ROWS_PER_INPUT": rows // max(x.shape[-2], 1),
                "EVEN_DEPTH": depth % tile.depth == 0,
            },
        )

    def _splits(self, tile: Tile, tiles: int) -> bool:
        fitting = _WORKSPACE_FLOATS // (MOST_SEGMENTS * tile.rows * tile.outputs)
        return tiles <= min(tile.split_waves * self._multiprocessors, fitting, _MOST_SPLIT_TILES)


def _descriptor(matrix: Tensor, rows: int, tile: Tile) -> TensorDescriptor | None:
    """For TMA, if it can read `matrix`. Experts, or ranks' parts, lie one below another."""
    steps = (matrix.storage_offset(), matrix.stride(-2))
    is_aligned = all(step * matrix.itemsize % _TMA_ALIGNMENT_BYTES == 0 for step in steps)
    if not (tile.tma and is_aligned and matrix.numel()):
        return None
    return TensorDescriptor.from_tensor(matrix.flatten(0, -2), [rows, tile.depth])
