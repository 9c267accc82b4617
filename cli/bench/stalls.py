"""How long the largest requests make a Lockstep server's other callers wait."""

import asyncio
import io
import json
import logging
import time
from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress
from dataclasses import asdict, dataclass

import aiohttp
from rich.table import Table

from lockstep.cli.bench.largest_requests import LARGEST_REQUESTS, LargeRequest
from lockstep.cli.bench.tables import rendered
from lockstep.cli.client.endpoint import Endpoint, require_success

logger = logging.getLogger(__name__)

_ALONE = "alone"
_AFTERMATH_S = 0.5  # in which the server frees what the request held
_PROBE_INTERVAL_S = 0.01
_STREAM_TOKENS = 2000


@dataclass(frozen=True)
class Stalls:
    """The longest waits while one request was served."""

    gateway_ms: float  # for the answer to a probe, which only the gateway's loop can delay
    stream_ms: float  # between a stream's chunks: steps, and the merging of tokens, count too
    seconds: float
    request_bytes: int
    reply_bytes: int


def measure_stalls(endpoint: Endpoint, names: list[str]) -> dict[str, Stalls]:
    context = endpoint.get("/v1/models", lambda models: _context_of(endpoint.model, models["data"]))
    results = {_ALONE: asyncio.run(_beside(endpoint, None, context))}
    for name in names:
        results[name] = asyncio.run(_beside(endpoint, LARGEST_REQUESTS[name](context), context))
        logger.info("%s: the gateway paused for %.0f ms", name, results[name].gateway_ms)
    return results


def stalls_as_json(results: dict[str, Stalls]) -> str:
    return json.dumps({name: asdict(stalls) for name, stalls in results.items()}, indent=2)


def stalls_as_text(results: dict[str, Stalls]) -> str:
    table = Table("Request", box=None)
    headings = "Sent, MiB", "Reply, MiB", "Seconds", "Gateway's pause, ms", "Stream's pause, ms"
    for heading in headings:
        table.add_column(heading, justify="right")
    for name, each in results.items():
        sizes = (f"{size / 2**20:.1f}" for size in (each.request_bytes, each.reply_bytes))
        pauses = f"{each.gateway_ms:.0f}", f"{each.stream_ms:.0f}"
        table.add_row(name, *sizes, f"{each.seconds:.1f}", *pauses)
    return rendered(table)


def _context_of(model: str, cards: list[dict[str, str]]) -> int:
    return int({card["id"]: card for card in cards}[model]["max_model_len"])


async def _beside(endpoint: Endpoint, request: LargeRequest | None, context: int) -> Stalls:
    content = request.content(endpoint.model) if request else b""
    async with endpoint.session() as session:
        signs = _probes(endpoint, session), _chunks(endpoint, session, context)
        for sign in signs:
            await anext(sign)
        began, is_over = time.perf_counter(), asyncio.Event()
        pauses = asyncio.gather(*(_longest_pause_ms(sign, is_over) for sign in signs))
        try:
            reply_bytes = await _send(endpoint, session, request, content) if request else 0
            seconds = time.perf_counter() - began
            await asyncio.sleep(_AFTERMATH_S)
        finally:
            is_over.set()
            gateway_ms, stream_ms = await pauses
    return Stalls(gateway_ms, stream_ms, seconds, len(content), reply_bytes)


async def _longest_pause_ms(signs: AsyncGenerator[None], is_over: asyncio.Event) -> float:
    longest, last = 0.0, time.perf_counter()
    async with aclosing(signs):
        async for _ in signs:
            now = time.perf_counter()
            longest, last = max(longest, now - last), now
            if is_over.is_set():
                break
    return 1000 * longest


async def _probes(endpoint: Endpoint, session: aiohttp.ClientSession) -> AsyncGenerator[None]:
    while True:
        async with session.get(f"{endpoint.url}/v2/health/live") as response:
            await require_success(response)
        yield
        await asyncio.sleep(_PROBE_INTERVAL_S)


async def _chunks(
    endpoint: Endpoint, session: aiohttp.ClientSession, context: int
) -> AsyncGenerator[None]:
    """One stream after another. They are urgent, so that none waits in the request's queue."""
    tokens = min(context // 2, _STREAM_TOKENS)
    body = {"prompt": "Once", "max_tokens": tokens, "ignore_eos": True, "priority": -1}
    while True:
        async for _ in endpoint.stream(session, "/v1/completions", body):
            yield


async def _send(
    endpoint: Endpoint, session: aiohttp.ClientSession, request: LargeRequest, content: bytes
) -> int:
    """Returns the size of the reply, which is dropped: parsing it would stall this client."""
    url, reply_bytes = endpoint.url + request.route, 0
    with suppress(TimeoutError):
        async with (
            asyncio.timeout(request.hangs_up_after_s),
            session.request(
                request.method, url, data=io.BytesIO(content), headers=request.headers
            ) as response,
        ):
            if not (request.is_refused and response.status == 400):
                await require_success(response)
            async for piece in response.content.iter_any():
                reply_bytes += len(piece)
    return reply_bytes
