"""Measure a model's perplexity on a text file, to see what quantising it costs."""

import argparse
import math
from collections.abc import Iterator
from pathlib import Path
from queue import SimpleQueue
from typing import TYPE_CHECKING, Any

from pydantic import ValidationError

from lockstep.cli.settings.flags import add_flags, flag_name, given_flags
from lockstep.engine.config import EngineConfig
from lockstep.engine.errors import LockstepError, first_problem
from lockstep.engine.request import Output, Request, SamplingParams

if TYPE_CHECKING:
    from lockstep.engine.text.tokenizer import Tokenizer

_MOST_TEXT_BYTES = 64 * 2**20


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--text", required=True, type=Path, metavar="FILE", help="the text to score, in UTF-8")
    add("--window", type=int, default=1024, metavar="N", help="tokens at a time (default: 1024)")
    add("--llama-cpp", type=Path, metavar="ENV", help="a virtual environment with llama-cpp-python")
    several: dict[str, Any] = {"type": Path, "action": "append", "default": []}
    add("--gguf", metavar="FILE", help="also score this in llama.cpp; may be repeated", **several)
    add_flags(parser, EngineConfig)


def run(options: argparse.Namespace) -> None:
    from lockstep.cli.bench.lineup import llama_entries
    from lockstep.engine.checkpoint.metadata import Checkpoint
    from lockstep.engine.client.local import local_engine
    from lockstep.engine.worker.memory import readable

    config, text = _config(options), _read(options.text)
    peers = llama_entries(options)
    checkpoint = Checkpoint.of(config)
    windows = list(_windows(text, checkpoint.tokenizer, options.window))
    if not windows:
        raise LockstepError(f"{options.text} is too short to score")

    deliveries: SimpleQueue[list[Output]] = SimpleQueue()
    scoring = SamplingParams(max_tokens=0, prompt_logprobs=0)
    with local_engine(config, deliveries.put) as engine:
        weight_bytes = engine.executor.runner.decoder.weight_bytes
        logprobs: list[float] = []
        for window in windows:
            engine.submit([Request(window, scoring)])
            logprobs += _scores(deliveries)
    print(f"{_summary(logprobs)}, with {readable(weight_bytes)} of weights on rank 0", flush=True)
    for gguf, entry in zip(options.gguf, peers, strict=True):
        with entry as peer:
            assert peer.child
            logprobs = [each for window in windows for each in peer.child.ask({"window": window})]
        size = readable(gguf.expanduser().stat().st_size)
        print(f"{_summary(logprobs)}, with {gguf.name} of {size} in llama.cpp", flush=True)


def _summary(logprobs: list[float]) -> str:
    perplexity = math.exp(-math.fsum(logprobs) / len(logprobs))
    return f"perplexity {perplexity:.4f} over {len(logprobs):,} tokens"


def _config(options: argparse.Namespace) -> EngineConfig:
    try:
        return EngineConfig(**given_flags(options, EngineConfig))
    except ValidationError as error:
        name, problem = first_problem(error)
        raise LockstepError(f"{flag_name(name)}: {problem}") from error


def _read(path: Path) -> str:
    try:
        if path.stat().st_size > _MOST_TEXT_BYTES:
            raise LockstepError(f"{path} is larger than {_MOST_TEXT_BYTES >> 20} MiB")
        return path.read_text(encoding="utf-8-sig").strip()
    except (OSError, UnicodeDecodeError) as error:
        raise LockstepError(f"cannot read {path}: {error}") from error


def _windows(text: str, tokenizer: "Tokenizer", size: int) -> Iterator[list[int]]:
    """They do not overlap, and each begins as a prompt does. Its first token has no score."""
    prefix, tokens = list(tokenizer.vocabulary.prefix), tokenizer.encode(text, False)
    if size <= max(1, len(prefix)):
        raise LockstepError(f"--window must be more than {max(1, len(prefix))}")
    step = size - len(prefix)
    for start in range(0, len(tokens), step):
        if len(window := prefix + tokens[start : start + step]) > 1:
            yield window


def _scores(deliveries: SimpleQueue[list[Output]]) -> Iterator[float]:
    while True:
        for output in deliveries.get():
            if output.error:
                raise output.error
            yield from (
                token.logprob for token in output.prompt_tokens if token.logprob is not None
            )
            if output.is_last:
                return
