"""The stage that runs one round of `lockstep bench-gpu`, with a profile."""

from dataclasses import asdict
from functools import partial
from typing import Any

import torch

from lockstep.cli.bench.gpu.benchmark import Benchmark
from lockstep.cli.bench.gpu.contenders import INEXACT, LOCKSTEP
from lockstep.cli.bench.gpu.figures import Failure, Finding, summary
from lockstep.cli.bench.gpu.shapes import SHAPES
from lockstep.cli.bench.gpu.workloads import WORKLOADS
from lockstep.cli.doctor.gpu.sizes import Checks, Sizes
from lockstep.engine.errors import LockstepError

_ROOM_FOR_8B_BYTES = 36 * 2**30  # with a cache for every workload


def run(sizes: Sizes) -> Checks:
    """Run the benchmark as checks.

    A check is named once it has run. The log says which workload a hang or a crash was in.
    """
    is_roomy = sizes.engine.device == "cuda" and torch.cuda.mem_get_info(0)[0] > _ROOM_FOR_8B_BYTES
    shape = "8b" if is_roomy else "1b"
    usual: dict[str, Any] = {"shapes": {shape: SHAPES[shape]}, "workloads": WORKLOADS}
    usual |= {"rounds": 1, "profiled": ("decode-64",)}
    for finding in Benchmark(sizes.engine, **usual | sizes.benchmark).run([LOCKSTEP, INEXACT]):
        yield summary(finding).partition("\n")[0], partial(_figures, finding)


def _figures(finding: Finding) -> dict[str, Any]:
    if isinstance(finding, Failure):
        raise LockstepError(finding.error)
    return asdict(finding)
