"""Runs the GPU benchmark: the card, then each shape's kernels, then each engine on that shape."""

import logging
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch

from lockstep.cli.bench.gpu.card import Bench
from lockstep.cli.bench.gpu.contenders import LOCKSTEP, Contender
from lockstep.cli.bench.gpu.figures import Card, EngineFigure, Failure, Finding, Profile
from lockstep.cli.bench.gpu.shapes import Shape, write_shape
from lockstep.cli.bench.gpu.workloads import Workload
from lockstep.engine.checkpoint.metadata import Checkpoint
from lockstep.engine.config import EngineConfig
from lockstep.engine.devices.choice import choose_kernels, open_device
from lockstep.engine.distributed.shard import WHOLE
from lockstep.engine.errors import LockstepError
from lockstep.engine.families.spec import ModelSpec

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Benchmark:
    config: EngineConfig  # but for its model
    shapes: dict[str, Shape]
    workloads: dict[str, Workload]
    rounds: int = 3
    profiled: tuple[str, ...] = ()  # workloads
    card_side: int = 8192
    kernel_rows: tuple[int, ...] = (1, 64, 256, 4096)  # the last is also attention's prompt

    def run(self, contenders: list[Contender]) -> Iterator[Finding]:
        device = open_device(self.config, gpu_index=0, ranks_on_host=1)
        bench = Bench(choose_kernels(self.config, device, torch.bfloat16))
        yield (card := bench.card(self.card_side))
        for name, shape in self.shapes.items():
            with tempfile.TemporaryDirectory() as folder:
                spec = Checkpoint.open(write_shape(shape, Path(folder))).spec
                if all(each.copies == 1 for each in spec.matrices()):
                    yield from (bench.matmuls(name, spec, rows) for rows in self.kernel_rows)
                for tokens in self.kernel_rows[-1:]:
                    yield from bench.prefill_attention(name, spec.attention[0].heads(WHOLE), tokens)
                torch.cuda.empty_cache()
                config = self.config.model_copy(update={"model": folder})
                for contender in contenders:
                    yield from self._contend(contender, config, name, spec, card)

    def _contend(
        self, contender: Contender, config: EngineConfig, shape: str, spec: ModelSpec, card: Card
    ) -> Iterator[Finding]:
        """A workload that fails ends the worker. The next gets another, if one can start."""
        timed = [(name, False) for name, each in self.workloads.items() if contender.takes(each)]
        # Last, since a process that has been profiled may stay slower.
        profiled = [(name, True) for name in self.profiled if contender is LOCKSTEP]
        ask: Callable[[Any], Any] | None = None
        gpus = config.tensor_parallel_size
        with ExitStack() as worker:
            for name, is_profile in timed + profiled:
                workload = self.workloads[name]
                job = partial(workload.job, spec.vocabulary_size)
                logger.info("Running %s, %s, on %s", shape, name, contender.name)
                try:
                    ask = ask or worker.enter_context(contender.started(config))
                    if is_profile:
                        yield Profile(shape, name, ask({"profile": job()}))
                        continue
                    ask(job())  # it may compile
                    steps = sorted(workload.step(spec, ask(job())) for _ in range(self.rounds))
                    seconds, tokens, read_bytes, flops = steps[len(steps) // 2]
                    yield EngineFigure(
                        *(shape, name, contender.name, seconds, tokens / seconds),
                        share_of_bandwidth=read_bytes / seconds / gpus / card.bytes_per_s,
                        share_of_arithmetic=flops / seconds / gpus / card.flops,
                    )
                except LockstepError as error:
                    yield Failure(shape, name, contender.name, str(error))
                    if ask is None:
                        return
                    ask = None
                    worker.close()
