"""Time the GPU path beside other engines and the card's limits, on random weights, without Ray."""

import argparse
import json
import logging
import signal
from pathlib import Path

from lockstep.cli.bench.flags import add_rounds
from lockstep.cli.bench.gpu.shapes import SHAPES
from lockstep.cli.bench.gpu.workloads import WORKLOADS
from lockstep.engine.config import EngineConfig
from lockstep.engine.devices.discovery import count_gpus, with_device
from lockstep.engine.errors import LockstepError

logger = logging.getLogger(__name__)

ON_GPU = EngineConfig(
    model="unset", device="cuda", dtype="bfloat16", load_format="dummy", prompt_lookup=False
)
_USUAL_SHAPES = ["1b", "8b", "moe-128"]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--shape",
        action="append",
        choices=SHAPES,
        help=f"a model's sizes; may be repeated (default: {', '.join(_USUAL_SHAPES)})",
    )
    add(
        "--workload",
        action="append",
        choices=WORKLOADS,
        metavar="NAME",
        help=f"{', '.join(WORKLOADS)}; may be repeated (default: all)",
    )
    add(
        "--tp",
        type=int,
        default=1,
        choices=range(1, 17),
        metavar="N",
        help="GPUs to use (default: 1)",
    )
    add_rounds(parser)
    add("--profile", action="store_true", help="also show where the GPU's time goes, by kernel")
    add("--json", action="store_true", help="print JSON in place of tables")

    add = parser.add_argument_group("others to time").add_argument
    add(
        "--transformers",
        action=argparse.BooleanOptionalAction,
        help="transformers' generate, compiled, which takes minutes (default: with one GPU)",
    )
    add("--vllm", type=Path, metavar="ENV", help="a virtual environment with vLLM")


def run(options: argparse.Namespace) -> None:
    from lockstep.cli.bench.gpu import contenders, figures

    if options.transformers and options.tp > 1:
        raise LockstepError("--transformers is timed on one GPU, so it needs --tp 1")
    ours = [contenders.LOCKSTEP, contenders.INEXACT]
    has_transformers = options.transformers is not False and options.tp == 1
    peers = [contenders.TRANSFORMERS] if has_transformers else []
    peers += [contenders.vllm(options.vllm)] if options.vllm else []
    config = ON_GPU.model_copy(update={"tensor_parallel_size": options.tp})
    config = with_device(config, options.tp, count_gpus())

    from lockstep.cli.bench.gpu.benchmark import Benchmark

    shapes = {name: SHAPES[name] for name in options.shape or _USUAL_SHAPES}
    workloads = {name: WORKLOADS[name] for name in options.workload or WORKLOADS}
    profiled = tuple(workloads) if options.profile else ()
    findings = []
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # to clean up, as on Ctrl-C
    for finding in Benchmark(config, shapes, workloads, options.rounds, profiled).run(ours + peers):
        logger.info("%s", figures.summary(finding).partition("\n")[0])
        findings.append(finding)
    print(
        json.dumps(figures.as_json(findings), indent=2)
        if options.json
        else figures.as_text(findings)
    )
    failed = {each.engine for each in findings if isinstance(each, figures.Failure)}
    if failed & {each.name for each in ours}:
        raise LockstepError("some workloads failed")
