"""Measure latency and throughput: of a model beside other engines, or of any OpenAI server."""

import argparse
import re
from pathlib import Path
from typing import Any

from lockstep.cli.bench.flags import ROUNDS, add_rounds
from lockstep.cli.bench.largest_requests import LARGEST_REQUESTS
from lockstep.cli.bench.workloads import (
    NEIGHBOURS,
    NO_SPECULATION,
    USUAL_WORKLOADS,
    WORKLOADS,
    Workload,
    streams,
)
from lockstep.cli.client.targets import (
    DEFAULT_URL,
    TARGET_HELP,
    add_target_flags,
    endpoint_for,
    is_url,
    model_settings,
)
from lockstep.cli.settings.flags import flag_name
from lockstep.engine.errors import LockstepError

_MAX_CLIENTS = 1024
_MAX_TOKENS = 2**24  # over all the clients of a workload
_FOR_WORKLOADS = (
    "workload",
    "sweep",
    "beside",
    "rounds",
    "engine",
    "llama_cpp",
    "gguf",
    "openvino",
    "openvino_model",
    "vllm",
    "vllm_mode",
    "transformers",
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("targets", nargs="*", default=[DEFAULT_URL], metavar="MODEL|URL", help=TARGET_HELP)
    add(
        "--workload",
        action="append",
        type=_workload,
        default=[],
        metavar="NAME",
        help=f"{', '.join(WORKLOADS)} or CLIENTS:IN:OUT; may be repeated "
        f"(default: {', '.join(USUAL_WORKLOADS)})",
    )
    add(
        "--sweep",
        type=_sweep,
        default=[],
        metavar="N,N,...",
        help="time these numbers of streams, and plot latency against throughput",
    )
    add(
        "--beside",
        action="append",
        choices=NEIGHBOURS,
        default=[],
        help="also time each workload beside a slow grammar, or a beam search 16 wide",
    )
    add(
        "--stalls",
        nargs="*",
        choices=LARGEST_REQUESTS,
        metavar="NAME",
        help="in place of workloads, send the largest request of every sort, or of these, beside "
        f"a stream, and report the longest pauses: {', '.join(LARGEST_REQUESTS)}",
    )
    add_rounds(parser, default=None)
    add("--json", action="store_true", help="print JSON in place of tables")
    add_target_flags(parser)

    add = parser.add_argument_group("others to time").add_argument
    add("--engine", action="store_true", help="MODEL's engine alone, to show what serving costs")
    add("--llama-cpp", type=Path, metavar="ENV", help="a virtual environment with llama-cpp-python")
    several: dict[str, Any] = {"type": Path, "action": "append", "default": []}
    add("--gguf", metavar="FILE", help="the weights for llama.cpp; may be repeated", **several)
    add("--openvino", type=Path, metavar="ENV", help="a virtual environment with openvino-genai")
    add("--openvino-model", metavar="FOLDER", help="an export for it; may be repeated", **several)
    add("--vllm", type=Path, metavar="ENV", help="a virtual environment with vLLM's CPU build")
    add("--vllm-mode", choices=["eager", "compiled"], help="how vLLM runs (default: both)")
    add("--transformers", nargs="?", const=True, metavar="MODEL", help="transformers' generate")


def run(options: argparse.Namespace) -> None:
    (_time_workloads if options.stalls is None else _time_stalls)(options)


def _time_stalls(options: argparse.Namespace) -> None:
    from lockstep.cli.bench.stalls import measure_stalls, stalls_as_json, stalls_as_text

    if given := [name for name in _FOR_WORKLOADS if getattr(options, name)]:
        raise LockstepError(f"--stalls cannot go with {flag_name(given[0])}")
    if len(options.targets) > 1:
        raise LockstepError("--stalls takes one MODEL or URL")
    with endpoint_for(options.targets[0], options) as endpoint:
        results = measure_stalls(endpoint, options.stalls or list(LARGEST_REQUESTS))
    print(stalls_as_json(results) if options.json else stalls_as_text(results), flush=True)


def _time_workloads(options: argparse.Namespace) -> None:
    from lockstep.cli.bench.lineup import peer_entries, server_entries, started
    from lockstep.cli.bench.model import Model
    from lockstep.cli.bench.report import Report
    from lockstep.cli.bench.roofline import Machine
    from lockstep.cli.bench.rounds import measure

    rounds = options.rounds or ROUNDS
    names = [target for target in options.targets if not is_url(target)]
    if len(names) > 1:
        raise LockstepError("name one MODEL at most; a URL has a port, or starts with http://")
    chosen = options.workload + options.sweep or map(WORKLOADS.get, USUAL_WORKLOADS)
    workloads = list(dict.fromkeys(chosen))
    if options.beside and any(each.turns > 1 for each in workloads):
        raise LockstepError("--beside cannot go with the agent workload")
    workloads += [each.beside(name) for each in workloads for name in dict.fromkeys(options.beside)]
    settings = model_settings(options, options.targets)
    settings = NO_SPECULATION | settings
    model = Model.open(names[0], settings, workloads) if names else None
    peers = peer_entries(options, workloads, model)

    with started(server_entries(options, settings) + peers) as contenders:
        results = {each.name: measure(each, contenders, rounds) for each in workloads}
        machine, ceilings = None, {}
        if model and model.config.device == "cpu":
            machine, spec = Machine.measure(model.factors), model.checkpoint.spec
            ceilings = {
                each.name: machine.ceiling(spec, model.weight_bits, each)
                for each in workloads
                if each.turns == 1
            }
        report = Report(results, contenders, machine, ceilings, options.sweep)
        print(report.as_json() if options.json else report.as_text(), flush=True)


def _workload(text: str) -> Workload:
    if text in WORKLOADS:
        return WORKLOADS[text]
    if not re.fullmatch(r"[1-9]\d*(:[1-9]\d*){2}", text):
        names = ", ".join(WORKLOADS)
        raise argparse.ArgumentTypeError(f"give {names}, or CLIENTS:IN:OUT such as 4:256:64")
    clients, prompt_tokens, output_tokens = map(int, text.split(":"))
    return _within_limits(Workload(text, clients, prompt_tokens, output_tokens))


def _sweep(text: str) -> list[Workload]:
    if not re.fullmatch(r"[1-9]\d*(,[1-9]\d*)*", text):
        raise argparse.ArgumentTypeError("give numbers of streams, such as 1,8,64")
    return [_within_limits(streams(count)) for count in sorted(set(map(int, text.split(","))))]


def _within_limits(workload: Workload) -> Workload:
    if workload.clients > _MAX_CLIENTS or workload.clients * workload.context_tokens > _MAX_TOKENS:
        raise argparse.ArgumentTypeError(
            f"a workload has at most {_MAX_CLIENTS:,} clients and {_MAX_TOKENS:,} tokens"
        )
    return workload
