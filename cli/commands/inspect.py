"""Describe a checkpoint and the memory that it needs, without loading its weights."""

import argparse
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, get_args

from pydantic import ValidationError

from lockstep.cli.commands.layouts import propose_layout
from lockstep.cli.settings.flags import flag_name
from lockstep.cli.settings.spellings import plain_setting
from lockstep.deployments.config import ModelConfig
from lockstep.engine.config import Quantization
from lockstep.engine.devices.discovery import count_gpus
from lockstep.engine.errors import LockstepError, first_problem

if TYPE_CHECKING:
    from lockstep.engine.checkpoint.format import Format
    from lockstep.engine.checkpoint.metadata import Checkpoint
    from lockstep.engine.distributed.shard import Shard
    from lockstep.engine.families.spec import ModelSpec
    from lockstep.engine.loading.precision import Precision

_SETTINGS = (
    *("tensor_parallel_size", "pipeline_parallel_size", "enable_expert_parallel"),
    *("prefill_tp", "kv_offloading_size", "max_model_len", "quantization"),
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help="a Hugging Face hub name, or a folder")
    for name, short in ("tensor", "--tp"), ("pipeline", "--pp"):
        add(f"--{name}-parallel-size", short, type=int, metavar="N", help="as for `serve`")
    add("--enable-expert-parallel", action="store_true", help="as for `serve`")
    add("--prefill-tp", type=int, metavar="N", help="also size a prefill replica's ranks")
    add("--kv-offloading-size", type=float, metavar="GIB", help="say how many tokens that keeps")
    add("--max-model-len", type=int, metavar="N", help="the context that a layout must cache")
    add(
        "--gpus",
        type=str.lower,
        metavar="[NODESx]GPUSxGIB",
        help="propose a layout for these GPUs: 2x8x80 is two nodes of eight with 80 GiB each",
    )
    add(
        "--quantization",
        "-q",
        type=str.lower,
        choices=get_args(Quantization),
        default="auto",
        help="size the weights as `serve` would load them with this (default: auto)",
    )
    add("--tokenizer", help="a tokenizer's file, folder or hub name (default: the model's own)")
    add(
        "--hf-overrides",
        type=partial(plain_setting, "hf_overrides"),
        metavar="JSON",
        help="keys that replace those of the model's config.json",
    )
    add("--revision", help="the hub branch, tag or commit")


def run(options: argparse.Namespace) -> None:
    from lockstep.engine.checkpoint.locate import locate
    from lockstep.engine.checkpoint.metadata import Checkpoint, ModelOptions, detect_format
    from lockstep.engine.checkpoint.pooling import with_pooling
    from lockstep.engine.loading.precision import Precision

    config = _config(options)
    if not isinstance(overrides := options.hf_overrides, dict | None):
        raise LockstepError("--hf-overrides must be a JSON object")
    folder = locate(options.model, options.revision, weights=False)
    format = detect_format(folder, overrides)
    family = format.family(options.tokenizer)
    spec = with_pooling(family.spec(), family, folder, format.settings(), "auto")
    on_cpu = not (options.gpus or count_gpus())
    precision = Precision.of(options.quantization, format.quantisation(), rotates=on_cpu)
    is_stretched = spec.longest_context > spec.context_length
    stretched = f", or up to {spec.longest_context:,} with --max-model-len" if is_stretched else ""
    facts = {
        "family": type(family).__name__,
        "format": format.name,
        "weights": _weight_files(format)
        if Path(options.model).expanduser().is_dir()
        else "on the hub",
        "parameters": f"{spec.parameters():,}",
        "context": f"{spec.context_length:,} tokens{stretched}",
    }
    if [path.name for path in folder.iterdir()] == ["config.json"] and not options.tokenizer:
        facts["tokenizer"] = "none"
    else:
        facts |= _text_facts(Checkpoint.open(folder, options.tokenizer, ModelOptions(overrides)))
    if options.gpus:
        config, facts["layout"] = propose_layout(options.gpus, config, spec, precision)
    facts |= _rank_facts("rank", config, spec, precision)
    if pool := config.prefill_pool:
        facts |= _rank_facts("prefill", pool, spec, precision)
    if size := config.kv_offloading_size:
        shards = precision.shards(spec, config)
        token_bytes = max(map(spec.cached_bytes_per_token, shards)) * len(shards)
        facts["host cache"] = f"{size * 2**30 / max(1, token_bytes):,.0f} tokens of 16 bits"
    for label, fact in facts.items():
        print(f"{label + ':':13}{fact}")


def _config(options: argparse.Namespace) -> ModelConfig:
    given = {name: it for name in _SETTINGS if (it := getattr(options, name)) is not None}
    try:
        pool = {"prefill_replicas": 1} if "prefill_tp" in given else {}
        return ModelConfig(model=options.model, **given | pool)
    except ValidationError as error:
        name, problem = first_problem(error)
        raise LockstepError(f"{flag_name(name)}: {problem}" if name else problem) from error


def _rank_facts(
    label: str, config: ModelConfig, spec: "ModelSpec", precision: "Precision"
) -> dict[str, str]:
    from lockstep.engine.worker.memory import readable

    facts, experts = {}, max(getattr(block, "experts", 0) for block in spec.blocks)
    for rank, shard in enumerate(precision.shards(spec, config)):
        layers, parts = list(spec.layers_of(shard)), [f"{_heads(spec, shard)} heads"]
        if config.pipeline_parallel_size > 1:
            parts.insert(0, f"layers {layers[0]} to {layers[-1]}")
        if experts and shard.has_whole_experts:
            parts.append(f"{len(shard.experts(experts)[0])} experts")
        parts.append(f"{readable(precision.weight_bytes(spec, shard))} of {precision.name} weights")
        facts[f"{label} {rank}"] = "; ".join([*parts, *_cache(spec, shard)])
    return facts


def _text_facts(checkpoint: "Checkpoint") -> dict[str, str]:
    from lockstep.engine.chat.format import ChatFormat

    tokenizer = checkpoint.tokenizer
    chat = ChatFormat.load(checkpoint.folder, tokenizer, None)
    ends = (
        f"{token} {tokenizer.bytes_of(token).decode(errors='replace')!r}"
        for token in sorted(checkpoint.end_tokens)
    )
    task = pooling.task if (pooling := checkpoint.spec.pooling) else "generate"
    return {
        "task": task + ", from text and images" * bool(checkpoint.spec.vision),
        "tokenizer": f"{checkpoint.tokenizer_file.name}, {tokenizer.token_count:,} tokens",
        "chat format": chat.name if chat else "none",
        "end tokens": ", ".join(ends) or "none",
    }


def _heads(spec: "ModelSpec", shard: "Shard") -> int:
    return shard.heads(max(getattr(block, "query_heads", 0) for block in spec.blocks), 1).width


def _cache(spec: "ModelSpec", shard: "Shard") -> Iterator[str]:
    from lockstep.engine.worker.memory import readable

    narrow, wide, eight = (
        f"{spec.cached_bytes_per_token(shard, *kind) / 1024:.1f}"
        for kind in ((2, False), (4, False), (2, True))
    )
    yield f"{narrow} KiB a cached token, or {wide} in float32, or {eight} in 8 bits"
    windows = (each.window for each in spec.attention if each.window)
    if (window := max(windows, default=spec.context_length)) < spec.context_length:
        later = spec.cached_bytes(window + 1, shard) - spec.cached_bytes(window, shard)
        yield f"{later / 1024:.1f} KiB past {window:,} tokens"
    if state := spec.cached_bytes(0, shard):
        yield f"{readable(state)} of state for each sequence"


def _weight_files(format: "Format") -> str:
    try:
        files = format.weight_files()
    except LockstepError as error:
        return f"cannot be loaded: {error}"
    return f"{len(files)} file(s) of {sum(path.stat().st_size for path in files):,} bytes"
