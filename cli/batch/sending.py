"""Sends a batch's calls, a few at a time, and waits when the server asks it to."""

import asyncio
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from email.utils import parsedate_to_datetime

import aiohttp

from lockstep.cli.batch.input import Call, Line
from lockstep.cli.batch.output import Error, Record, Response
from lockstep.cli.endpoint import Endpoint, body_of, error_text, require_success

_PAUSES_S = (0.5, 1, 2, 4, 8, 16)  # between tries, unless the server names its own
_LONGEST_PAUSE_S = 3600
_PASSING_FAULTS = (502, 503, 504)


async def send_all(
    endpoint: Endpoint, lines: Iterator[Line], concurrency: int, write: Callable[[Record], None]
) -> None:
    async def work() -> None:
        for line in lines:
            if line.call:
                write(_record(line, await _send(endpoint, session, line.call)))

    async with endpoint.session() as session:
        workers = [asyncio.create_task(work()) for _ in range(concurrency)]
        try:
            await asyncio.gather(*workers)
        finally:  # before the session closes, which the others would take for failures
            for worker in workers:
                worker.cancel()
            await asyncio.gather(*workers, return_exceptions=True)


async def _send(endpoint: Endpoint, session: aiohttp.ClientSession, call: Call) -> Response:
    """Raises only if no other line could succeed either: the server is gone, or refuses the key."""
    url, body = endpoint.url + call.url, {"model": endpoint.model} | call.body
    pauses = iter(_PAUSES_S)
    while True:
        try:
            async with session.post(url, json=body) as response:
                if response.status == 401:
                    await require_success(response)
                answer = await body_of(response)
        except aiohttp.ClientError:
            if (pause := next(pauses, None)) is None:
                raise
            await asyncio.sleep(pause)
            continue
        if response.status == 429:  # a full queue is no fault, and uses up no try
            pause = _PAUSES_S[1]
        elif response.status not in _PASSING_FAULTS or (pause := next(pauses, None)) is None:
            request_id = response.headers.get("x-request-id", "")
            return Response(status_code=response.status, request_id=request_id, body=answer)
        await asyncio.sleep(_retry_after_s(response.headers.get("retry-after", ""), pause))


def _retry_after_s(header: str, otherwise: float) -> float:
    """The header holds seconds or a date."""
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
