"""Runs the engine's GPU path at real sizes on meta tensors, and notes all that it would do.

Meta tensors hold no data, so a step that read a value back from the device would fail here.
"""

from collections import Counter
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

from lockstep.cli.bench.gpu.shapes import SHAPES, write_shape
from lockstep.engine.checkpoint.metadata import Checkpoint
from lockstep.engine.config import EngineConfig
from lockstep.engine.devices.device import Device
from lockstep.engine.distributed.channel import Channel
from lockstep.engine.distributed.group import RankGroup
from lockstep.engine.families.llama import Llama, Mixtral
from lockstep.engine.kv_cache.layout import CacheLayout
from lockstep.engine.kv_cache.manager import KVCacheManager
from lockstep.engine.kv_cache.spec import FULL
from lockstep.engine.limits import ModelLimits
from lockstep.engine.loading.loader import WeightLoader
from lockstep.engine.loading.precision import AS_STORED
from lockstep.engine.loading.reader import Reader
from lockstep.engine.model.decoder import Decoder
from lockstep.engine.sampling.sampler import Sampler
from lockstep.engine.scheduling.scheduler import Scheduler
from lockstep.engine.scheduling.step import Step
from lockstep.engine.worker.executor import Executor
from lockstep.engine.worker.model_runner import ModelRunner
from lockstep.kernels.cuda.hardware import Hardware
from lockstep.kernels.cuda.kernels import TritonKernels

META = torch.device("meta")
GPUS = {
    80: Hardware("A100", 80, 108),
    90: Hardware("H100", 90, 132),
    100: Hardware("B200", 100, 148),
}
CACHE_BLOCKS = 100_000


@dataclass
class Trace:
    launches: list = field(default_factory=list)  # in graphs or not
    eager_launches: list = field(default_factory=list)
    graphs: int = 0
    uploaded_bytes: int = 0
    downloaded_bytes: int = 0
    waits: list = field(default_factory=list)  # for the device: the launches queued by then

    @property
    def counts(self):
        return Counter(launch.kernel.__name__ for launch in self.launches)


class TracingKernels(TritonKernels):
    """A graph is captured when it is first replayed, since most never are."""

    def __init__(self, dtype=torch.bfloat16, capability=90):
        super().__init__(META, dtype, GPUS[capability])
        self.trace, self._is_in_graph = Trace(), False

    def launch(self, *launches):
        self.trace.launches += launches
        self.trace.eager_launches += () if self._is_in_graph else launches

    def _capture(self, operations):
        def replay():
            self.trace.graphs, self._is_in_graph = self.trace.graphs + 1, True
            operations()
            self._is_in_graph = False

        return replay


class MetaDevice(Device):
    def __init__(self, kernels):
        self.torch, self._kernels = META, kernels

    def upload(self, values, dtype=torch.int32):
        tensor = super().upload(values, dtype)
        self._kernels.trace.uploaded_bytes += tensor.nbytes
        return tensor.to(META)

    def download(self, tensor):
        """Every token is an `a`."""
        self._kernels.trace.downloaded_bytes += tensor.nbytes
        return torch.full(tensor.shape, A, dtype=tensor.dtype)

    def fence(self):
        trace = self._kernels.trace
        queued = len(trace.launches)
        return lambda: trace.waits.append(queued)


class MetaTensors:
    unread = frozenset()

    def __contains__(self, name):
        return False

    def read(self, name, shape, rows, columns, dtype):
        part = torch.empty(shape, device=META)[rows]
        return part[:, columns] if part.dim() > 1 else part


@cache
def tokenizer():
    with TemporaryDirectory() as folder:
        return Checkpoint.open(write_shape(SHAPES["8b"], Path(folder))).tokenizer


A = 65  # in that tokenizer


class TracedEngine:
    """One rank, with the leader's scheduler and sampler."""

    def __init__(self, shape, kernels=None, rank=0, group=None, layers=None, **settings):
        self.kernels = kernels = kernels or TracingKernels()
        self.config = config = EngineConfig(model=shape, device="cuda", **settings)
        spec = (Mixtral if "moe" in shape else Llama)(**SHAPES[shape]).spec()
        spec = replace(spec, layers=spec.layers[:layers])
        self.context = context = config.max_model_len or spec.context_length
        shard = spec.shard(rank, config.tensor_parallel_size, config.exact)
        reader, device = Reader(MetaTensors(), AS_STORED, None), MetaDevice(kernels)
        decoder = Decoder(spec, WeightLoader(reader, kernels, shard, spec.hidden_size, 16))
        decoder.group = group or RankGroup()
        self.runner = ModelRunner(decoder, device, config, context)
        self.runner.allocate_cache({FULL: CACHE_BLOCKS}, kernels.activation_type)
        limits = ModelLimits(spec.vocabulary_size, context, frozenset({0}))
        self.sampler = Sampler(kernels, device, limits, config.max_num_seqs, tokenizer())
        cache = KVCacheManager(CacheLayout(), CACHE_BLOCKS)
        self.scheduler = Scheduler(config, limits, cache)
        self.executor = Executor(self.runner, self.sampler, Channel(), isolates_failures=False)

    def launch(self, chunks):
        self.kernels.trace = Trace()
        self.flight = self.executor.launch(Step(list(chunks)))
        return self.kernels.trace
