"""Sends a batch's calls, a few at a time, and waits when the server asks it to."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import suppress
from email.utils import parsedate_to_datetime
from typing import Any, NamedTuple, TypeVar

import aiohttp
from tenacity import (
    RetryCallState,
    retry,
    retry_if_exception_type,
    retry_if_result,
    stop_after_attempt,
    wait_exponential,
    wait_random,
)

from lockstep.cli.client.endpoint import Endpoint, body_of, error_text, require_success
from lockstep.cli.commands.batch.input import Call, Line
from lockstep.cli.commands.batch.output import Error, Record, Response

VERIFY_ROUTE: Any = "/v1/verify"  # which no batch may name

_TRIES = 7
_BACK_OFF = wait_exponential(multiplier=0.5, max=16)  # unless the server names its own pause
_JITTER = wait_random(0, 0.5)  # or calls that were refused together would return together
_LONGEST_PAUSE_S = 3600
_TRANSIENT_STATUSES = (502, 503, 504)

Send = Callable[[Call], Awaitable[Response]]
_Item = TypeVar("_Item")


class _Reply(NamedTuple):
    response: Response
    retry_after: str


async def send_all(
    endpoint: Endpoint, lines: Iterator[Line], concurrency: int, write: Callable[[Record], None]
) -> None:
    async def answer(line: Line, send: Send) -> None:
        if line.call:
            write(_record(line, await send(line.call)))

    await for_each(endpoint, lines, concurrency, answer)


async def for_each(
    endpoint: Endpoint,
    items: Iterator[_Item],
    concurrency: int,
    handle: Callable[[_Item, Send], Awaitable[None]],
) -> None:
    async def send(call: Call) -> Response:
        return (await _send(endpoint, session, call)).response

    async def work() -> None:
        for item in items:
            await handle(item, send)

    async with endpoint.session() as session:
        workers = [asyncio.create_task(work()) for _ in range(concurrency)]
        try:
            await asyncio.gather(*workers)
        finally:  # before the session closes, which the others would take for failures
            for worker in workers:
                worker.cancel()
            await asyncio.gather(*workers, return_exceptions=True)


def _pause_s(state: RetryCallState) -> float:
    header = "" if not state.outcome or state.outcome.failed else state.outcome.result().retry_after
    return _retry_after_s(header, _BACK_OFF(state)) + _JITTER(state)


def _last_outcome(state: RetryCallState) -> Any:
    return state.outcome and state.outcome.result()


@retry(
    retry=retry_if_exception_type(aiohttp.ClientError)
    | retry_if_result(lambda reply: reply.response.status_code in _TRANSIENT_STATUSES),
    wait=_pause_s,
    stop=stop_after_attempt(_TRIES),
    retry_error_callback=_last_outcome,
)
@retry(  # a full queue is no fault, and uses up no try
    retry=retry_if_result(lambda reply: reply.response.status_code == 429), wait=_pause_s
)
async def _send(endpoint: Endpoint, session: aiohttp.ClientSession, call: Call) -> _Reply:
    """Send one call. Raises only if no line could succeed: the server is gone, or the key wrong."""
    body = call.body if call.url == VERIFY_ROUTE else {"model": endpoint.model} | call.body
    async with session.post(endpoint.url + call.url, json=body) as answer:
        if answer.status == 401:
            await require_success(answer)
        response = Response(
            status_code=answer.status,
            request_id=answer.headers.get("x-request-id", ""),
            body=await body_of(answer),
            model=call.model or endpoint.model,
        )
        return _Reply(response, answer.headers.get("retry-after", ""))


def _retry_after_s(header: str, otherwise: float) -> float:
    """The pause that a Retry-After header asks for, in seconds or as a date."""
    seconds = otherwise
    with suppress(ValueError):
        seconds = float(header)
    with suppress(ValueError, OverflowError):
        seconds = parsedate_to_datetime(header).timestamp() - time.time()
    return min(_LONGEST_PAUSE_S, max(0.05, seconds))


def _record(line: Line, response: Response) -> Record:
    error = None
    if response.status_code != 200 or not isinstance(response.body, dict):
        message = f"the server answered {response.status_code}: {error_text(response.body)}"
        error = Error(code="request_failed", message=message, line=line.number)
    return Record(id=line.id, custom_id=line.custom_id, response=response, error=error)
