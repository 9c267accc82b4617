"""The proxy's guard, in the HTTP server that Serve uses."""

import asyncio
import random
import socket
from collections import deque
from contextlib import asynccontextmanager

import httpx
import psutil
import pytest
import uvicorn
from starlette.responses import Response, StreamingResponse

from lockstep.deployments.http.bodies import WholeResponse
from lockstep.deployments.http.slow_readers import DropSlowReaders
from support.servers import wait_until

MIB = 2**20


@asynccontextmanager
async def listening(app, **limits):
    config = uvicorn.Config(DropSlowReaders(app, **limits), lifespan="off", log_level="critical")
    server = uvicorn.Server(config)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        running = asyncio.create_task(server.serve([listener]))
        yield listener.getsockname()
        server.should_exit = server.force_exit = True
        await running


@pytest.mark.parametrize(("max_unread_bytes", "max_stall_s"), [(MIB, 600), (2**40, 0.1)])
def test_a_client_that_does_not_read_seems_to_have_hung_up(max_unread_bytes, max_stall_s):
    async def scenario():
        sent, has_ended = [], asyncio.Event()

        async def endless():
            while True:
                sent.append(MIB // 4)
                yield bytes(MIB // 4)
                await asyncio.sleep(0.005)

        async def app(scope, receive, send):
            scope["asgi"]["spec_version"] = "2.3"  # listen for the disconnect, as the proxy does
            await StreamingResponse(endless())(scope, receive, send)
            has_ended.set()

        async with listening(app, max_unread_bytes=max_unread_bytes, max_stall_s=max_stall_s) as at:
            with socket.create_connection(at) as client:
                client.sendall(b"GET / HTTP/1.1\r\nHost: here\r\n\r\n")
                await asyncio.wait_for(has_ended.wait(), 30)
        assert sum(sent) < 32 * MIB  # the kernel's buffers take some

    asyncio.run(scenario())


def test_the_socket_of_a_client_that_does_not_read_is_closed():
    def is_open(port):
        ends = (each for each in psutil.Process().net_connections() if each.raddr)
        return any(each.laddr.port == port for each in ends)

    async def scenario():
        async with listening(Response(bytes(64 * MIB)), max_unread_bytes=MIB, max_stall_s=1) as at:
            with socket.create_connection(at) as client:
                client.sendall(b"GET / HTTP/1.1\r\nHost: here\r\n\r\n")
                await asyncio.to_thread(wait_until, lambda: is_open(at[1]), 30)
                await asyncio.to_thread(wait_until, lambda: not is_open(at[1]), 30)

    asyncio.run(scenario())


@pytest.mark.parametrize("size", [0, 1, MIB // 4, MIB // 4 + 1, 5 * MIB])
def test_a_client_that_reads_gets_a_reply_of_any_size_whole(size):
    async def scenario():
        body = random.Random(0).randbytes(size)
        async with (
            listening(Response(body), max_unread_bytes=MIB, max_stall_s=60) as (host, port),
            httpx.AsyncClient() as client,
        ):
            assert (await client.get(f"http://{host}:{port}")).content == body

    asyncio.run(scenario())


def test_a_whole_reply_that_leaves_in_many_writes_may_outrun_its_reader():
    async def scenario():
        writes = [random.Random(seed).randbytes(MIB // 4) for seed in range(40)]
        response = WholeResponse(deque(writes))
        async with (
            listening(response, max_unread_bytes=MIB // 8, max_stall_s=60) as (host, port),
            httpx.AsyncClient() as client,
        ):
            assert (await client.get(f"http://{host}:{port}")).content == b"".join(writes)

    asyncio.run(scenario())
