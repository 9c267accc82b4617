"""Loads the second of three ranks. Prints the most memory that took, and the shard's size."""

import sys
from pathlib import Path

import psutil
import torch

from lockstep.engine.checkpoint.metadata import Checkpoint
from lockstep.engine.checkpoint.tensors import TensorFiles
from lockstep.engine.distributed.shard import Shard
from lockstep.engine.loading.loader import WeightLoader
from lockstep.engine.loading.precision import Precision
from lockstep.engine.loading.reader import Reader
from lockstep.engine.model.decoder import Decoder
from lockstep.kernels.cpu.kernels import CpuKernels


def private_bytes():
    usage = psutil.Process().memory_info()
    return usage.rss - usage.shared


class Watched(CpuKernels):
    peak = 0

    def _scatter(self, *arguments):
        packed = super()._scatter(*arguments)  # the parts and their packed copy are both alive
        self.peak = max(self.peak, private_bytes())
        return packed

    def compact(self, matrix):
        compact = super().compact(matrix)
        self.peak = max(self.peak, private_bytes())
        return compact


if __name__ == "__main__":
    checkpoint, kernels = Checkpoint.open(Path(sys.argv[1]), sys.argv[2]), Watched(threads=1)
    kernels.empty(1, dtype=torch.uint8)  # this trims the heap, which must not pass for a saving
    before, spec = private_bytes(), checkpoint.spec
    files = TensorFiles(checkpoint.folder, checkpoint.format.tensors())
    precision = Precision.of(sys.argv[3], None, rotates=True)
    reader = Reader(files, precision, None)
    decoder = Decoder(spec, WeightLoader(reader, kernels, Shard(1, 3), spec.hidden_size, 128))
    print(kernels.peak - before, decoder.weight_bytes)
