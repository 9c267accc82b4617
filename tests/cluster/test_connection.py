"""A gateway's link and a leader's dispatcher, over a real socket, with a scripted engine."""

import asyncio
from contextlib import asynccontextmanager, closing
from dataclasses import replace

import pytest

from lockstep.cluster.rpc.connection import Connection, Listener
from lockstep.cluster.rpc.dispatcher import Dispatcher
from lockstep.cluster.rpc.gossip import Report
from lockstep.cluster.rpc.link import GroupLink
from lockstep.cluster.rpc.messages import (
    GroupInfo,
    Hello,
    OutputBatch,
    ReplicaStatus,
    RequestBatch,
    Scheduled,
)
from lockstep.engine.limits import ModelLimits
from lockstep.engine.request import Output, Request, SamplingParams, Token
from lockstep.engine.runtime_state import Serving
from lockstep.engine.scheduling.scheduler import Load
from support.loops import on_a_loop, until

INFO = GroupInfo({"model": "m"}, 4, ModelLimits(10, 10, frozenset([2])), [], "print")


class Engine:
    load = Load(0, 0, 1024, 0, 0, 0)
    failure, lag_s, resident_adapters = None, 0.0, ()

    def __init__(self):
        self.submitted, self.cancelled = [], []
        self.submit, self.cancel = self.submitted.extend, self.cancelled.extend

    def watch_cache(self, on_change):
        pass

    def start(self, deliver, announce):
        self.deliver, self.announce = deliver, announce


async def open_listener(timeout_s=30):
    listener = Listener(timeout_s)
    await listener.open("127.0.0.1")
    return listener


@asynccontextmanager
async def linked(timeout_s=30):
    """Gives an engine that holds one request, the link, its task, and what was heard."""
    engine, listener, heard = Engine(), await open_listener(), []
    connection = await Connection.connect(listener.endpoint)
    serving = asyncio.create_task(
        Dispatcher(engine, INFO, Serving()).serve(await listener.accept(), timeout_s)
    )

    def hear(message):
        heard.extend(message.outputs if isinstance(message, OutputBatch) else [message])

    with closing(GroupLink("id", await connection.receive(), connection, asyncio.Future)) as link:
        assert link.info == INFO
        running = asyncio.create_task(link.run(30, hear, on_stall=lambda: None))
        link.submit(Request([1], SamplingParams(), id="a"))
        await until(lambda: engine.submitted)
        yield engine, link, running, heard
        running.cancel()
    await asyncio.wait_for(serving, 30)


@on_a_loop
async def test_messages_of_any_size_arrive_whole_and_in_order():
    listener = await open_listener()
    messages = [
        RequestBatch(),
        Scheduled(["a" * 5 * 2**20]),
        RequestBatch(cancelled=["a"]),
        Scheduled([]),
    ]
    with (
        closing(await Connection.connect(listener.endpoint)) as near,
        closing(await listener.accept()) as far,
    ):
        sending = asyncio.gather(*map(near.send, messages))
        assert [await far.receive() for _ in messages] == messages
        await sending
        near.close()
        with pytest.raises(ConnectionError):
            await far.receive()


@on_a_loop
async def test_a_listener_admits_one_peer_that_has_the_key():
    listener = await open_listener()
    with pytest.raises(ConnectionError):
        await Connection.connect(replace(listener.endpoint, key=bytes(64)))
    (await Connection.connect(listener.endpoint)).close()
    (await listener.accept()).close()
    with pytest.raises(ConnectionError):
        await Connection.connect(listener.endpoint)


@on_a_loop
async def test_a_peer_trusts_only_a_listener_that_has_the_key():
    listener = await open_listener()
    with pytest.raises(ConnectionError, match="does not have the key"):
        await Connection.connect(
            replace(listener.endpoint, key=listener.endpoint.key[:32] + bytes(32))
        )
    (await listener.accept()).close()


@on_a_loop
async def test_a_listener_that_nobody_comes_to_closes():
    listener = await open_listener(timeout_s=0.01)
    with pytest.raises(TimeoutError):
        await listener.accept()
    with pytest.raises(ConnectionRefusedError):
        await Connection.connect(listener.endpoint)


@on_a_loop
async def test_outputs_reach_their_listener_and_a_cancellation_the_engine():
    async with linked() as (engine, link, _, heard):
        engine.deliver([Output("a", [Token(7)])])
        await until(lambda: heard == [Output("a", [Token(7)])])
        link.cancel("a")
        await until(lambda: engine.cancelled == ["a"])


@on_a_loop
async def test_the_work_of_a_gateway_that_goes_is_cancelled():
    async with linked() as (engine, *_):
        assert not engine.cancelled
    assert engine.cancelled == ["a"]


@on_a_loop
async def test_an_idle_gateway_is_kept_and_a_frozen_one_is_not():
    async with linked(timeout_s=2) as (engine, _, running, _):
        await asyncio.sleep(2.5)
        assert not engine.cancelled
        running.cancel()
        await until(lambda: engine.cancelled == ["a"])


@on_a_loop
async def test_a_broken_engine_ends_the_link_and_its_answers_are_dropped():
    async with linked() as (engine, _, running, heard):
        engine.failure = TimeoutError()
        engine.deliver([Output("a", error=engine.failure)])
        with pytest.raises(ExceptionGroup) as caught:
            await running
        assert caught.group_contains(ConnectionError)
        assert not heard


@on_a_loop
async def test_a_gateway_learns_that_a_request_was_scheduled_even_if_the_leader_then_dies():
    async with linked() as (engine, _, running, heard):
        await asyncio.wrap_future(engine.announce(["a", "another gateway's"]))
        engine.failure = MemoryError()
        await asyncio.wait([running])
        assert running.exception() and heard == [Scheduled(["a"])]


@on_a_loop
async def test_a_report_reaches_the_leader_even_if_the_gateway_has_no_further_turn():
    listener, reports = await open_listener(), {"gateway": Report(1, {}, [])}
    hello = Hello(INFO, ReplicaStatus(Engine.load), Serving())
    connection = await Connection.connect(listener.endpoint)
    with closing(await listener.accept()) as leader:
        with closing(GroupLink("id", hello, connection, asyncio.Future)) as link:
            link.send_reports(reports)
        assert (await leader.receive()).reports == reports
