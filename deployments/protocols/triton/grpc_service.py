"""KServe v2's remote calls. Each needs a key, unless it is named as a probe."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AbstractContextManager, aclosing, suppress
from functools import partial
from typing import Any, NoReturn

import grpc
from google.protobuf.message import DecodeError

from lockstep.deployments.frontend.catalog import Caller, Catalog
from lockstep.deployments.frontend.errors import Failure, UnknownModelError
from lockstep.deployments.http.draining import is_draining
from lockstep.deployments.protocols.triton import repository
from lockstep.deployments.protocols.triton.grpc_infer import closing_piece, infer, infer_in_pieces
from lockstep.deployments.protocols.triton.grpc_messages import MESSAGES, SERVICE, Message
from lockstep.engine.errors import RequestError, UnavailableError

_REQUESTS_AT_ONCE = 512  # on one stream. Later ones stay unread until there is room
_STATUS_CHARACTERS = 600  # it travels escaped, in a header that clients limit to 8 KiB
_CODES = {
    400: grpc.StatusCode.INVALID_ARGUMENT,
    401: grpc.StatusCode.UNAUTHENTICATED,
    403: grpc.StatusCode.PERMISSION_DENIED,
    404: grpc.StatusCode.NOT_FOUND,
    429: grpc.StatusCode.RESOURCE_EXHAUSTED,
    503: grpc.StatusCode.UNAVAILABLE,
}

Context = grpc.aio.ServicerContext[bytes, bytes]
Call = Callable[[Caller, Message], Awaitable[Message]]
Outbox = asyncio.Queue[bytes | Failure | None]  # a failure or None ends the stream


class InferenceService:
    """The service's handlers. They take bytes, so nothing is parsed for a caller with no key."""

    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog
        self._readers: set[asyncio.Task[None]] = set()

    def handler(self) -> grpc.GenericRpcHandler:
        unary = {name: partial(self._probe, name, probe) for name, probe in _PROBES.items()}
        unary |= {name: partial(self._call, name, call) for name, call in _CALLS.items()}
        methods: dict[str, grpc.RpcMethodHandler[Any, Any]] = {
            name: grpc.unary_unary_rpc_method_handler(method) for name, method in unary.items()
        }
        methods["ModelStreamInfer"] = grpc.stream_stream_rpc_method_handler(self._stream)
        return grpc.method_handlers_generic_handler(SERVICE, methods)

    def stop_reading(self) -> None:
        """End each stream once it has answered what it has read: idle ones would stay for ever."""
        for reader in self._readers:
            reader.cancel()

    async def _probe(
        self, name: str, probe: Callable[[Catalog], dict[str, bool]], _: bytes, context: Context
    ) -> bytes:
        return _written(MESSAGES[f"{name}Response"](**probe(self._catalog)))

    async def _call(self, name: str, call: Call, content: bytes, context: Context) -> bytes:
        try:
            with self._admitting(context) as caller:
                return _written(await call(caller, _parsed(f"{name}Request", content)))
        except Exception as error:
            await _abort(context, Failure.of(error))

    async def _stream(self, contents: AsyncIterator[bytes], context: Context) -> None:
        outbox = Outbox(1)
        answering = asyncio.create_task(self._answer_all(contents, context, outbox))
        try:
            while isinstance(item := await outbox.get(), bytes):
                await context.write(item)
        finally:
            answering.cancel()
        if item:
            await _abort(context, item)

    async def _answer_all(
        self, contents: AsyncIterator[bytes], context: Context, outbox: Outbox
    ) -> None:
        async def read() -> None:
            room = asyncio.Semaphore(_REQUESTS_AT_ONCE)
            async for content in contents:
                answer = answers.create_task(self._answer(content, context, outbox))
                answer.add_done_callback(lambda _: room.release())
                await room.acquire()

        try:
            with self._admitting(context):
                async with asyncio.TaskGroup() as answers:
                    self._readers.add(reader := answers.create_task(read()))
                    reader.add_done_callback(self._readers.discard)
            if reader.cancelled():
                raise UnavailableError("this gateway is stopping: open a new stream")
        except Exception as error:
            await outbox.put(Failure.of(error))
        else:
            await outbox.put(None)

    async def _answer(self, content: bytes, context: Context, outbox: Outbox) -> None:
        """Answer one request. It fails alone, unless its stream has `triton_grpc_error`."""
        request = MESSAGES["ModelInferRequest"]()
        try:
            with self._admitting(context) as caller:
                request = _parsed("ModelInferRequest", content)
                async with aclosing(infer_in_pieces(caller, request)) as pieces:
                    async for piece in pieces:
                        await outbox.put(_written(piece))
        except Exception as error:
            failure = Failure.of(error)
            is_fatal = _headers(context).get("triton_grpc_error", "").lower() == "true"
            await outbox.put(
                failure if is_fatal else _written(closing_piece(request, failure.message))
            )

    def _admitting(self, context: Context) -> AbstractContextManager[Caller]:
        return self._catalog.admitting(_headers(context))


async def _server_metadata(caller: Caller, request: Message) -> Message:
    return MESSAGES["ServerMetadataResponse"](**repository.SERVER_METADATA)


async def _repository_index(caller: Caller, request: Message) -> Message:
    is_ready = caller.router().is_healthy
    models = [] if request.ready and not is_ready else repository.repository_index(is_ready)
    return MESSAGES["RepositoryIndexResponse"](models=models)


async def _model_ready(caller: Caller, request: Message) -> Message:
    response = MESSAGES["ModelReadyResponse"]()
    with suppress(UnknownModelError):
        repository.find_model(request.name, request.version)
        response.ready = caller.router().is_healthy
    return response


async def _model_metadata(caller: Caller, request: Message) -> Message:
    metadata = repository.model_metadata(request.name, request.version)
    return MESSAGES["ModelMetadataResponse"](**metadata)


async def _model_config(caller: Caller, request: Message) -> Message:
    config = repository.model_config(request.name, request.version)
    return MESSAGES["ModelConfigResponse"](config=config)


_PROBES: dict[str, Callable[[Catalog], dict[str, bool]]] = {
    "ServerLive": lambda catalog: {"live": True},
    "ServerReady": lambda catalog: {"ready": not is_draining() and catalog.router().is_healthy},
}
_CALLS: dict[str, Call] = {
    "ServerMetadata": _server_metadata,
    "RepositoryIndex": _repository_index,
    "ModelReady": _model_ready,
    "ModelMetadata": _model_metadata,
    "ModelConfig": _model_config,
    "ModelInfer": infer,
}


def _headers(context: Context) -> dict[str, str]:
    """Of those that are repeated, the first."""
    return {key: str(value) for key, value in reversed(list(context.invocation_metadata() or ()))}


def _parsed(kind: str, content: bytes) -> Message:
    try:
        return MESSAGES[kind].FromString(content)
    except DecodeError as error:
        raise RequestError(f"the message is not a valid {kind}") from error


def _written(message: Message) -> bytes:
    content: bytes = message.SerializeToString()
    return content


async def _abort(context: Context, failure: Failure) -> NoReturn:
    code = _CODES.get(failure.status, grpc.StatusCode.INTERNAL)
    await context.abort(code, failure.message[:_STATUS_CHARACTERS])
