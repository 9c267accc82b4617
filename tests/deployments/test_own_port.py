"""The gateway's own HTTP port. Every test of a local server also passes through it."""

import asyncio
import socket
from contextlib import asynccontextmanager

import httpx
import pytest
from starlette.background import BackgroundTask
from starlette.requests import Request
from starlette.responses import Response, StreamingResponse

from lockstep.deployments.http.lending import borrow, bound, lending
from lockstep.deployments.http.server import HttpPort
from lockstep.engine.errors import StartupError, UnavailableError
from support.loops import on_a_loop, until

MIB = 2**20
GET = b"GET / HTTP/1.1\r\nHost: here\r\n\r\n"


@asynccontextmanager
async def listening(app, **limits):
    with bound("127.0.0.1", 0) as held, lending(held) as name, borrow(name) as listener:
        port = HttpPort(listener, app, **limits)
        yield held.getsockname()
        port.require_open()
        await port.close()
        with pytest.raises(UnavailableError):
            port.require_open()


async def get(address, path="/", **options):
    async with httpx.AsyncClient() as client:
        return await client.get("http://{}:{}".format(*address) + path, **options)


@on_a_loop
async def test_a_call_keeps_its_id_or_gets_one():
    async with listening(Response()) as address:
        unnamed = [await get(address, headers=each) for each in ({}, {}, {"X-Request-Id": ""})]
        chosen = await get(address, headers={"X-Request-Id": "mine"})
    assert len({each.headers["x-request-id"] for each in unnamed} - {""}) == 3
    assert chosen.headers["x-request-id"] == "mine"


@on_a_loop
async def test_serves_own_routes_answer_as_its_proxy_would():
    async with listening(Response(status_code=401)) as address:
        assert (await get(address, "/-/healthz")).text == "success"
        assert (await get(address, "/-/routes")).json() == {"/": "lockstep"}


@on_a_loop
async def test_a_call_that_offers_http_2_keeps_its_body():
    async def echo(scope, receive, send):
        await Response(await Request(scope, receive).body())(scope, receive, send)

    offer = {"connection": "Upgrade, HTTP2-Settings", "upgrade": "h2c", "http2-settings": ""}
    async with listening(echo) as (host, port), httpx.AsyncClient() as client:
        answer = await client.post(f"http://{host}:{port}", content="all of it", headers=offer)
    assert answer.text == "all of it"


@on_a_loop
async def test_hanging_up_cancels_a_call_that_has_said_nothing():
    events = []

    async def app(scope, receive, send):
        events.append("began")
        try:
            await asyncio.Future()
        finally:
            events.append("ended")

    async with listening(app) as address:
        with socket.create_connection(address) as client:
            client.sendall(GET)
            await until(lambda: events == ["began"])
        await until(lambda: events == ["began", "ended"])


@on_a_loop
async def test_a_call_that_has_answered_may_finish_its_work():
    done = []

    async def tidy():
        await asyncio.sleep(0.05)
        done.append(True)

    async with listening(Response(background=BackgroundTask(tidy))) as address:
        await get(address)
        await until(lambda: done)


@on_a_loop
async def test_a_client_that_does_not_read_holds_up_its_call_and_is_dropped():
    sent, ended = [], []

    async def endless():
        while True:
            sent.append(MIB // 4)
            yield bytes(MIB // 4)
            await asyncio.sleep(0)

    async def app(scope, receive, send):
        try:
            await StreamingResponse(endless())(scope, receive, send)
        finally:
            ended.append(True)

    async with listening(app, max_stall_s=0.5) as address:
        with socket.create_connection(address) as client:
            client.sendall(GET)
            await until(lambda: ended)
    assert sum(sent) < 32 * MIB  # the kernel's buffers take some


@on_a_loop
async def test_of_two_servers_that_start_together_the_slower_is_refused():
    with bound("127.0.0.1", 0) as first, bound(*first.getsockname()) as second:
        first.listen()
        with pytest.raises(StartupError, match=r"cannot listen on port \d+ of 127.0.0.1"):
            HttpPort(second, Response())
