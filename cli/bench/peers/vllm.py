"""vLLM's CPU build, through its OpenAI server."""

import logging
import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from ctypes.util import find_library
from functools import partial

from lockstep.cli.bench.model import Model
from lockstep.cli.bench.peers.environment import Environment
from lockstep.cli.bench.rounds import Contender
from lockstep.cli.bench.server import time_server
from lockstep.cli.bench.workloads import Workload
from lockstep.cli.client.child import child, free_port
from lockstep.cli.client.targets import when_healthy
from lockstep.engine.devices.host import cores

logger = logging.getLogger(__name__)

_BLOCK_TOKENS = 128
_USUAL_CONTEXT = 8192  # vLLM compiles afresh for each context length


@contextmanager
def vllm(
    environment: Environment, mode: str, model: Model, dtype: str, workloads: list[Workload]
) -> Iterator[Contender]:
    port, key = free_port(), secrets.token_hex(16)
    usual = min(_USUAL_CONTEXT, model.checkpoint.spec.context_length)
    context = max(usual, *(each.context_tokens for each in workloads))
    needs = [(1, context), *((each.clients, each.context_tokens) for each in workloads)]
    tokens = max(clients * (length + 2 * _BLOCK_TOKENS) for clients, length in needs)
    command = [
        *environment.python,
        *("-m", "vllm.entrypoints.openai.api_server"),
        f"--model={model.checkpoint.folder}",
        f"--dtype={dtype}",
        "--host=127.0.0.1",
        f"--port={port}",
        f"--max-model-len={context}",
        f"--kv-cache-memory-bytes={int(4 * model.cached_values_per_token * tokens)}",
        "--disable-log-stats",
        "--disable-uvicorn-access-log",
        "--enforce-eager" if mode == "eager" else "--no-enforce-eager",
    ]
    if any(each.turns > 1 for each in workloads):  # it wants a parser even for a named tool
        command += ["--enable-auto-tool-choice", "--tool-call-parser=hermes"]
    variables = _best_settings(environment) | dict(os.environ)
    variables |= environment.vllm_variables | {"VLLM_API_KEY": key}
    with child(f"vLLM {mode}", command, variables) as server:
        logger.info("Starting %s; its log is %s", server.name, server.log)
        run = partial(time_server, when_healthy(server, port, key))
        yield Contender(server.name, run, f"{environment.version}, {dtype}", server)


def _best_settings(environment: Environment) -> dict[str, str]:
    """By default vLLM keeps a core for a scheduler that spins. Here the model gets every core."""
    if not (tcmalloc := find_library("tcmalloc_minimal")):
        logger.warning("vLLM is slower without tcmalloc, which is not installed")
    openmp = map(str, environment.folder.glob("lib/libiomp5.so"))
    return {
        "LD_PRELOAD": ":".join(filter(None, [tcmalloc, *openmp])),
        "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
        "OMP_NUM_THREADS": str(cores()),
        "KMP_BLOCKTIME": "5",
        "KMP_TPAUSE": "0",
    }
