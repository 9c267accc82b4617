"""Times a workload against an OpenAI-compatible server."""

import asyncio
import time
from typing import Any

import aiohttp

from lockstep.cli.bench.workloads import Timing, Workload
from lockstep.cli.endpoint import Endpoint
from lockstep.engine.errors import LockstepError


def time_server(endpoint: Endpoint, workload: Workload) -> list[Timing]:
    async def all_clients() -> list[Timing]:
        async with endpoint.session() as session:
            return await asyncio.gather(
                *(_stream(endpoint, session, prompt, workload) for prompt in workload.prompts())
            )

    return asyncio.run(all_clients())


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
    return Timing(sent, arrivals[0], arrivals[-1])
