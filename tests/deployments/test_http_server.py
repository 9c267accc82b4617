"""The gateways' HTTP server and its port. Every test of a whole server also passes through them."""

import asyncio
import random
import socket
from collections import deque
from contextlib import asynccontextmanager, closing

import httpx
import psutil
import pytest
from starlette.background import BackgroundTask
from starlette.requests import Request
from starlette.responses import Response, StreamingResponse

from lockstep.deployments.http.bodies import WholeResponse
from lockstep.deployments.http.server import HttpServer
from lockstep.deployments.http.shared_port import SharedPort, require_free
from lockstep.engine.errors import StartupError, UnavailableError
from support.loops import on_a_loop, until
from support.servers import free_port

MIB = 2**20
GET = b"GET / HTTP/1.1\r\nHost: here\r\n\r\n"


@pytest.fixture
def address():
    return "127.0.0.1", free_port()


@asynccontextmanager
async def listening(app, **limits):
    address = "127.0.0.1", free_port()
    server = HttpServer(SharedPort(*address, "ours"), app, **limits)
    yield address
    server.require_open()
    await server.close()
    with pytest.raises(UnavailableError):
        server.require_open()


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
async def test_the_socket_of_a_client_that_does_not_read_is_closed():
    def is_open():
        ends = (each for each in psutil.Process().net_connections() if each.raddr)
        return any(each.laddr.port == address[1] for each in ends)

    async with listening(Response(bytes(64 * MIB)), max_stall_s=1) as address:
        with socket.create_connection(address) as client:
            client.sendall(GET)
            await until(is_open)
            await until(lambda: not is_open())


@on_a_loop
async def test_a_client_that_reads_gets_a_reply_of_any_size_whole():
    body = random.Random(0).randbytes(10 * MIB)
    sizes = [0, 1, MIB // 4, MIB // 4 + 1, 5 * MIB]
    writes = deque(body[start : start + MIB // 4] for start in range(0, len(body), MIB // 4))
    replies = [*(Response(body[:size]) for size in sizes), WholeResponse(writes)]

    async def app(*call):
        await replies.pop(0)(*call)

    async with listening(app) as address:
        for size in *sizes, len(body):
            assert (await get(address)).content == body[:size]


@on_a_loop
async def test_no_call_is_lost_as_servers_replace_each_other(address):
    def start(name):
        return HttpServer(SharedPort(*address, "ours"), Response(name))

    async def call(headers):
        async with httpx.AsyncClient(headers=headers, timeout=60) as client:
            while not is_over:
                heard.append((await client.get("http://{}:{}".format(*address))).text)

    heard, is_over, server = [], False, start("first")
    async with asyncio.TaskGroup() as clients:
        for headers in [{}, {"connection": "close"}] * 2:
            clients.create_task(call(headers))
        await until(lambda: heard)
        for name in "second", "third":  # the third gets the port from one that did not bind it
            old, server = server, start(name)
            await old.close()
            await until(lambda name=name: set(heard[-8:]) == {name})
        is_over = True
    await server.close()
    require_free(*address)


@on_a_loop
async def test_callers_wait_for_a_server_while_anyone_holds_the_port(address):
    with closing(SharedPort(*address, "ours")) as held:
        assert not held.is_listening
        await HttpServer(SharedPort(*address, "ours"), Response()).close()
        assert held.is_listening
        reader, writer = await asyncio.open_connection(*address)
        writer.write(GET)
        server = HttpServer(SharedPort(*address, "ours"), Response())
        assert await reader.readline() == b"HTTP/1.1 200 OK\r\n"
        writer.close()
        await server.close()
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(address)
    SharedPort(*address, "ours").close()  # with no holder left, the next is the first again


def test_another_server_is_refused_the_port_even_if_they_start_together(address):
    refusal = pytest.raises(StartupError, match=r"port \d+ of 127.0.0.1: Address already in use")
    with closing(SharedPort(*address, "ours")) as ours:
        with closing(SharedPort(*address, "theirs")) as theirs:
            ours.listen()
            with refusal:
                theirs.listen()
        with refusal:
            SharedPort(*address, "later")
        with refusal:
            require_free(*address)
