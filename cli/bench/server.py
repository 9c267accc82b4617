"""Times a workload against an OpenAI-compatible server."""

import asyncio
import time
from dataclasses import replace
from itertools import cycle
from typing import Any

import aiohttp

from lockstep.cli.bench.agent import time_agents
from lockstep.cli.bench.workloads import Timing, Workload, neighbour_body
from lockstep.cli.client.endpoint import Endpoint
from lockstep.engine.errors import LockstepError

_NEIGHBOUR_TOKENS = 128


def time_server(endpoint: Endpoint, workload: Workload) -> list[Timing]:
    if workload.turns > 1:
        return time_agents(endpoint, workload)

    async def all_clients() -> list[Timing]:
        async with endpoint.session() as session:
            asked = (
                replace(endpoint, model=it) for it in cycle(workload.models or [endpoint.model])
            )
            clients = zip(asked, workload.prompts(), strict=False)
            streams = asyncio.gather(
                *(_stream(each, session, prompt, workload) for each, prompt in clients)
            )
            if workload.neighbour:
                beside = asyncio.create_task(_keep_running(endpoint, session, workload.neighbour))
                either: list[asyncio.Future[Any]] = [streams, beside]
                await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
                if not beside.cancel():  # only a failure ends it
                    streams.cancel()
                    await asyncio.gather(streams, return_exceptions=True)
                    await beside
            return await streams

    return asyncio.run(all_clients())


async def _keep_running(endpoint: Endpoint, session: aiohttp.ClientSession, neighbour: str) -> None:
    while True:
        body = neighbour_body(neighbour, _NEIGHBOUR_TOKENS)
        async for _ in endpoint.stream(session, "/v1/completions", body):
            pass


async def _stream(
    endpoint: Endpoint, session: aiohttp.ClientSession, prompt: list[int], workload: Workload
) -> Timing:
    body = {
        "prompt": prompt,
        "max_tokens": workload.output_tokens,
        "temperature": 0,
        "ignore_eos": True,
        "stream_options": {"include_usage": True},
    }
    arrivals: list[float] = []
    usage: dict[str, Any] = {}
    sent = time.perf_counter()
    async for chunk in endpoint.stream(session, "/v1/completions", body):
        if chunk.get("choices"):
            arrivals.append(time.perf_counter())
        usage = chunk.get("usage") or usage
    if (written := usage.get("completion_tokens")) != workload.output_tokens or not arrivals:
        raise LockstepError(
            f"{endpoint.url} reported {written} tokens, not {workload.output_tokens}: "
            "it must honour ignore_eos and stream_options.include_usage"
        )
    return Timing.of_stream(sent, arrivals)
