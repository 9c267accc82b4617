"""How the gRPC port opens, is shared and drains. No model is needed for that."""

import asyncio
import socket
from contextlib import contextmanager
from types import SimpleNamespace

import grpc
import pytest
from tritonclient.grpc import service_pb2, service_pb2_grpc

from lockstep.deployments.config import ServerConfig
from lockstep.deployments.protocols.triton import grpc_server
from lockstep.deployments.protocols.triton.grpc_server import GrpcPort
from lockstep.engine.errors import RequestError, StartupError
from support.servers import free_port

REQUEST = service_pb2.ModelInferRequest(
    model_name="ensemble", inputs=[{"name": "max_tokens", "datatype": "INT32", "shape": [0]}]
)


class SlowCatalog:
    """Holds each call until it is let go, and then refuses it."""

    def __init__(self):
        self.arrivals, self.let_go = asyncio.Queue(), asyncio.Event()

    @contextmanager
    def admitting(self, *headers):
        yield self

    def router(self):
        return SimpleNamespace(is_healthy=True)

    async def model(self):
        self.arrivals.put_nowait(None)
        await self.let_go.wait()
        raise RequestError("answered")


def config(port):
    return ServerConfig(grpc_port=port, models=[{"model": "any"}])


async def is_live(port):
    async with grpc.aio.insecure_channel(f"127.0.0.1:{port}") as channel:
        call = service_pb2_grpc.GRPCInferenceServiceStub(channel).ServerLive
        return await call(service_pb2.ServerLiveRequest()).code() == grpc.StatusCode.OK


def test_a_stopping_gateway_answers_what_it_has_read_and_leaves_the_port_to_the_next():
    async def scenario(port):
        catalog = SlowCatalog()
        old, new = GrpcPort(catalog), GrpcPort(catalog)
        await old.configure(config(port))
        async with grpc.aio.insecure_channel(f"127.0.0.1:{port}") as channel:
            stub = service_pb2_grpc.GRPCInferenceServiceStub(channel)
            unary, stream = stub.ModelInfer(REQUEST), stub.ModelStreamInfer()
            await stream.write(REQUEST)  # and its client would keep it open for ever
            for _ in range(2):
                await catalog.arrivals.get()
            await new.configure(config(port))
            closing = asyncio.create_task(old.close())
            await asyncio.sleep(0.3)
            assert not closing.done()

            catalog.let_go.set()
            assert await unary.details() == (await stream.read()).error_message == "answered"
            assert await stream.code() == grpc.StatusCode.UNAVAILABLE
            await closing
        assert await is_live(port)
        await new.close()

    asyncio.run(asyncio.wait_for(scenario(free_port()), 60))


def test_the_port_moves_with_the_settings_unless_the_new_one_is_taken():
    async def scenario(first, second):
        port = GrpcPort(SlowCatalog())
        await port.configure(config(first))
        with socket.create_server(("127.0.0.1", second)):
            with pytest.raises(StartupError, match=f"gRPC on 127.0.0.1:{second}"):
                await port.configure(config(second))
            assert await is_live(first)
        await port.configure(config(second))
        assert await is_live(second)
        await port.close()
        assert not await is_live(first) and not await is_live(second)

    asyncio.run(asyncio.wait_for(scenario(free_port(), free_port()), 60))


def test_a_draining_gateway_is_not_ready_and_sheds_its_streams_and_connections(
    monkeypatch, tmp_path
):
    monkeypatch.setenv("LOCKSTEP_DRAIN_FILE", str(file := tmp_path / "draining"))
    monkeypatch.setattr(grpc_server, "_SHED_S", 0.1)

    async def scenario(number):
        catalog = SlowCatalog()
        await (port := GrpcPort(catalog)).configure(config(number))
        async with grpc.aio.insecure_channel(f"127.0.0.1:{number}") as channel:
            stub = service_pb2_grpc.GRPCInferenceServiceStub(channel)
            assert (await stub.ServerReady(service_pb2.ServerReadyRequest())).ready
            await (stream := stub.ModelStreamInfer()).write(REQUEST)
            await catalog.arrivals.get()
            file.touch()
            assert not (await stub.ServerReady(service_pb2.ServerReadyRequest())).ready
            await channel.wait_for_state_change(grpc.ChannelConnectivity.READY)

            catalog.let_go.set()
            assert (await stream.read()).error_message == "answered"
            assert await stream.code() == grpc.StatusCode.UNAVAILABLE
        assert await is_live(number)
        await port.close()

    asyncio.run(asyncio.wait_for(scenario(free_port()), 60))
