"""Describe a checkpoint and the memory that it needs, without loading its weights."""

import argparse
from pathlib import Path
from typing import TYPE_CHECKING, get_args

from lockstep.engine.config import MAX_RANKS, Quantization
from lockstep.engine.errors import LockstepError

if TYPE_CHECKING:
    from lockstep.engine.checkpoint.format import Format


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
    add("--revision", help="the hub branch, tag or commit")


def run(options: argparse.Namespace) -> None:
    from lockstep.engine.chat.format import ChatFormat
    from lockstep.engine.checkpoint.metadata import Checkpoint
    from lockstep.engine.loading.precision import Precision
    from lockstep.engine.worker.memory import readable

    if not 1 <= (size := options.tensor_parallel_size) <= MAX_RANKS:
        raise LockstepError(f"--tp must be from 1 to {MAX_RANKS}")
    checkpoint = Checkpoint.fetch(options.model, options.revision, options.tokenizer, weights=False)
    spec, tokenizer = checkpoint.spec, checkpoint.tokenizer
    precision = Precision.of(options.quantization, checkpoint.quantisation)
    chat = ChatFormat.load(checkpoint.folder, tokenizer, None)
    ends = (
        f"{token} {tokenizer.bytes_of(token).decode(errors='replace')!r}"
        for token in sorted(checkpoint.end_tokens)
    )
    is_stretched = spec.longest_context > spec.context_length
    stretched = f", or up to {spec.longest_context:,} with --max-model-len" if is_stretched else ""
    facts = {
        "family": type(checkpoint.family).__name__,
        "format": checkpoint.format.name,
        "weights": _weight_files(checkpoint.format)
        if Path(options.model).expanduser().is_dir()
        else "on the hub",
        "parameters": f"{spec.parameters():,}",
        "context": f"{spec.context_length:,} tokens{stretched}",
        "tokenizer": f"{checkpoint.tokenizer_file.name}, {tokenizer.token_count:,} tokens",
        "chat format": chat.name if chat else "none",
        "end tokens": ", ".join(ends) or "none",
    }
    for rank in range(size):
        shard = spec.shard(rank, size)
        narrow, wide, int8 = (
            f"{spec.cached_bytes_per_token(shard, *kind) / 1024:.1f}"
            for kind in ((2, False), (4, False), (2, True))
        )
        facts[f"rank {rank}"] = (
            f"{spec.attention[0].heads(shard).queries} heads; "
            f"{readable(precision.weight_bytes(spec, shard))} of {precision.name} weights; "
            f"{narrow} KiB a cached token, or {wide} in float32, or {int8} in int8"
        )
    for label, fact in facts.items():
        print(f"{label + ':':13}{fact}")


def _weight_files(format: "Format") -> str:
    try:
        files = format.weight_files()
    except LockstepError as error:
        return f"cannot be loaded: {error}"
    return f"{len(files)} file(s) of {sum(path.stat().st_size for path in files):,} bytes"
