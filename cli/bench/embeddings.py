"""Time an embedding model through HTTP, beside sentence-transformers and ONNX Runtime."""

import argparse
import asyncio
import logging
import random
import statistics
import time
from base64 import b64decode
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import numpy as np
from rich.table import Table

from lockstep.cli.bench.flags import add_rounds
from lockstep.cli.bench.peers.environment import Environment
from lockstep.cli.bench.rounds import LOCKSTEP, taking_turn
from lockstep.cli.bench.tables import rendered
from lockstep.cli.client.child import Child, child
from lockstep.cli.client.endpoint import Endpoint, require_success
from lockstep.cli.client.targets import private_server
from lockstep.cli.settings.flags import add_flags, given_flags
from lockstep.deployments.config import ModelConfig
from lockstep.engine.devices.host import cores
from lockstep.engine.errors import LockstepError

logger = logging.getLogger(__name__)

_WORDS = (
    "the old bridge is made of stone and the new one of steel so that trains can cross the river "
    "before winter when water rises above its northern banks near our village"
)
_FEWEST_WORDS, _MOST_WORDS = 4, 250
_TEXTS_IN_A_CALL, _CLIENTS = 64, 4
_SAMPLE_TEXTS = 500

_Timed = tuple[float, list[list[float]]]  # seconds, and the first vectors


@dataclass
class _Contender:
    name: str
    process: Child
    run: Callable[[list[str]], _Timed]
    rates: list[float] = field(default_factory=list)
    memory_bytes: list[int] = field(default_factory=list)
    vectors: list[list[float]] = field(default_factory=list)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help="a Hugging Face hub name, or a folder")
    add("--texts", type=int, default=2000, metavar="N", help="in each round (default: 2000)")
    add_rounds(parser)
    add("--peers", type=Path, metavar="ENV", help="an environment with sentence-transformers")
    add("--onnx", type=Path, metavar="FILE", help="the model, for that environment's ONNX Runtime")
    add_flags(parser, ModelConfig, unlisted=True)
    parser.epilog = "The model flags of `lockstep serve`, such as --tp, work too."


def run(options: argparse.Namespace) -> None:
    if options.texts < 1:
        raise LockstepError("--texts must be at least 1")
    if options.onnx and not options.peers:
        raise LockstepError("--onnx needs --peers")
    with ExitStack() as stack:
        contenders = _start(options, stack)
        for number in range(1, options.rounds + 1):
            texts = mixed_texts(options.texts, seed=number)
            for each in contenders:
                with taking_turn(each.process):
                    seconds, each.vectors = each.run(texts)
                each.rates.append(len(texts) / seconds)
                each.memory_bytes.append(each.process.memory_bytes())
                logger.info("Round %d, %s: %.1f texts/s", number, each.name, each.rates[-1])
    print(_report(contenders, options.texts, options.rounds))


def mixed_texts(count: int, seed: int) -> list[str]:
    """Their lengths are spread evenly on a log scale, from a query's to a passage's."""
    rng, words = random.Random(seed), _WORDS.split()
    lengths = (_FEWEST_WORDS * (_MOST_WORDS / _FEWEST_WORDS) ** rng.random() for _ in range(count))
    return [" ".join(rng.choices(words, k=round(length))) for length in lengths]


def _start(options: argparse.Namespace, stack: ExitStack) -> list[_Contender]:
    from lockstep.engine.checkpoint.locate import locate

    peers: dict[str, tuple[Environment, list[str]]] = {}
    for package, file in [("sentence-transformers", None), ("onnxruntime", options.onnx)]:
        if options.peers and (file or package != "onnxruntime"):
            found = Environment.holding(options.peers, package)
            peers[found.version] = found, [str(file)] if file else []
    settings = given_flags(options, ModelConfig)
    del settings["model"]
    endpoint, server = stack.enter_context(private_server(options.model, settings))
    context = endpoint.get("/v1/models", lambda models: models["data"][0]["max_model_len"])
    sample = mixed_texts(min(options.texts, _SAMPLE_TEXTS), seed=0)
    contenders = [_Contender(LOCKSTEP, server, partial(_through_http, endpoint))]
    contenders[0].run(sample)
    server.suspend()
    for name, (environment, own) in peers.items():
        script = Path(__file__).with_name("peers") / "embedding_worker.py"
        arguments = script, locate(options.model, settings.get("revision")), cores(), context, *own
        command = [*environment.python, *map(str, arguments)]
        worker = stack.enter_context(child(name, command, {}, converses=True))
        contenders.append(
            _Contender(f"{name}, batches of {worker.ask(sample)}", worker, worker.ask)
        )
        worker.suspend()
    return contenders


def _through_http(endpoint: Endpoint, texts: list[str]) -> _Timed:
    starts, vectors = iter(range(0, len(texts), _TEXTS_IN_A_CALL)), {}
    body = {"encoding_format": "base64", "truncate_prompt_tokens": -1}

    async def client() -> None:
        async with endpoint.session() as session:
            for start in starts:
                inputs = {"input": texts[start : start + _TEXTS_IN_A_CALL]}
                async with session.post(
                    f"{endpoint.url}/v1/embeddings", json=body | inputs
                ) as reply:
                    await require_success(reply)
                    packed = (b64decode(each["embedding"]) for each in (await reply.json())["data"])
                    vectors[start] = [np.frombuffer(each, np.float32) for each in packed]

    async def all_clients() -> None:
        await asyncio.gather(*(client() for _ in range(_CLIENTS)))

    began = time.perf_counter()
    asyncio.run(all_clients())
    return time.perf_counter() - began, [each.tolist() for each in vectors[0]]


def _report(contenders: list[_Contender], texts: int, rounds: int) -> str:
    table, ours = Table("", box=None), contenders[0]
    memory = (f"MiB after {count:,}" for count in (texts, texts * rounds))
    for heading in "Texts/s", "Lockstep's lead", "Largest difference", *memory:
        table.add_column(heading, justify="right")
    for each in contenders:
        rate = statistics.median(each.rates)
        pairs = zip(ours.vectors, each.vectors, strict=False)
        difference = max(np.abs(np.subtract(*pair)).max() for pair in pairs)
        compared = f"{statistics.median(ours.rates) / rate:.2f}x", f"{difference:.1e}"
        sizes = (f"{each.memory_bytes[at] / 2**20:,.0f}" for at in (0, -1))
        table.add_row(each.name, f"{rate:.1f}", *(("", "") if each is ours else compared), *sizes)
    return rendered(table)
