"""Describe a checkpoint and the memory that it needs, without loading its weights."""

import argparse
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, get_args

from lockstep.cli.settings.spellings import plain_setting
from lockstep.engine.config import MAX_RANKS, Quantization
from lockstep.engine.errors import LockstepError

if TYPE_CHECKING:
    from lockstep.engine.checkpoint.format import Format
    from lockstep.engine.checkpoint.metadata import Checkpoint
    from lockstep.engine.distributed.shard import Shard
    from lockstep.engine.families.spec import ModelSpec


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help="a Hugging Face hub name, or a folder")
    add(
        "--tensor-parallel-size",
        "--tp",
        type=int,
        default=1,
        metavar="N",
        help="ranks (default: 1)",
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
    from lockstep.engine.worker.memory import readable

    if not 1 <= (size := options.tensor_parallel_size) <= MAX_RANKS:
        raise LockstepError(f"--tp must be from 1 to {MAX_RANKS}")
    if not isinstance(overrides := options.hf_overrides, dict | None):
        raise LockstepError("--hf-overrides must be a JSON object")
    folder = locate(options.model, options.revision, weights=False)
    format = detect_format(folder, overrides)
    family = format.family(options.tokenizer)
    spec = with_pooling(family.spec(), family, folder, format.settings(), "auto")
    precision = Precision.of(options.quantization, format.quantisation())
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
    for rank in range(size):
        shard = spec.shard(rank, size)
        weights = f"{readable(precision.weight_bytes(spec, shard))} of {precision.name} weights"
        facts[f"rank {rank}"] = "; ".join(
            [f"{_heads(spec, shard)} heads", weights, *_cache(spec, shard)]
        )
    for label, fact in facts.items():
        print(f"{label + ':':13}{fact}")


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
