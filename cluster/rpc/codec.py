"""Messages as MessagePack, and the protocol version that their schema gives."""

from hashlib import blake2b
from typing import Any

import msgspec
from msgspec import Raw, Struct, msgpack

from lockstep.cluster.rpc.messages import Message, PackedRequest, RequestBatch
from lockstep.engine.errors import GenerationError, RequestError, UnavailableError
from lockstep.engine.request import Image, Request, SamplingParams

_ERRORS = {kind.__name__: kind for kind in (RequestError, UnavailableError, GenerationError)}


def _pack_error(error: Any) -> tuple[str, str, str | None]:
    if not isinstance(error, Exception):
        raise NotImplementedError(type(error))
    names = (name for name, kind in _ERRORS.items() if isinstance(error, kind))
    message = str(error).encode(errors="replace").decode()  # it may quote a lone surrogate
    return next(names, GenerationError.__name__), message, getattr(error, "field", None)


def _unpack_error(_: type, packed: tuple[str, str, str | None]) -> Exception:
    name, message, field = packed
    return RequestError(message, field) if field else _ERRORS[name](message)


encode = msgpack.Encoder(enc_hook=_pack_error).encode
decode = msgpack.Decoder(Message, dec_hook=_unpack_error).decode


class RequestBatchBuilder:
    """Packs requests into a `RequestBatch`. What they share by identity is sent once."""

    def __init__(self) -> None:
        self._batch = RequestBatch()
        self._requests: dict[str, PackedRequest] = {}
        self._places: dict[int, tuple[int, object]] = {}  # holding the object keeps its id taken

    def add(self, request: Request) -> None:
        """Add a request. It is encoded now, so that one which cannot be sent fails alone."""
        try:
            parts = request.prompt, vars(request.params), request.cache_salt, request.images
            prompt, params, salt, images = map(self._share, parts)
        except (ValueError, TypeError, OverflowError) as error:
            raise RequestError(f"the request is malformed: {error}") from error
        self._requests[request.id] = PackedRequest(
            *(request.id, prompt, params, salt, request.choice, request.generated),
            key_name=request.key_name,
            second_segment=request.second_segment,
            images=images,
            adapter=request.adapter,
            weight_version=request.weight_version,
            claimed=request.claimed,
            prefill=request.prefill,
        )

    def cancel(self, request_id: str) -> None:
        if not self._requests.pop(request_id, None):
            self._batch.cancelled.append(request_id)

    def build(self) -> RequestBatch:
        self._batch.requests = list(self._requests.values())
        return self._batch

    def _share(self, value: object) -> int:
        if id(value) not in self._places:
            self._batch.shared.append(Raw(msgpack.encode(value)))
            self._places[id(value)] = len(self._batch.shared) - 1, value
        return self._places[id(value)][0]


def requests_in(batch: RequestBatch) -> list[Request]:
    """A batch's requests, sharing what they shared in the gateway, which has validated them."""
    shared = list(map(msgpack.decode, batch.shared))
    params = {
        place: SamplingParams.model_construct(**shared[place])
        for place in {each.params for each in batch.requests}
    }
    images = {
        place: msgspec.convert(shared[place], tuple[Image, ...])
        for place in {each.images for each in batch.requests}
    }
    return [
        Request(
            prompt=shared[each.prompt],
            params=params[each.params],
            choice=each.choice,
            generated=each.generated,
            cache_salt=shared[each.cache_salt],
            id=each.id,
            key_name=each.key_name,
            second_segment=each.second_segment,
            images=images[each.images],
            adapter=each.adapter,
            weight_version=each.weight_version,
            claimed=each.claimed,
            prefill=each.prefill,
        )
        for each in batch.requests
    ]


def version_of(messages: Any, params: type[SamplingParams]) -> str:
    """A digest of every field's name, place and type. Comments and class names are no part."""
    fields = {name: str(field.annotation) for name, field in params.model_fields.items()}
    schema = _shape(msgspec.inspect.type_info(messages)), fields, list(_ERRORS)
    return blake2b(msgspec.json.encode(schema), digest_size=6).hexdigest()


def _shape(node: object) -> object:
    if isinstance(node, tuple):
        return list(map(_shape, node))
    if not isinstance(node, Struct):
        return node
    parts = msgspec.structs.asdict(node).items()
    ignored = ("cls", "default", "default_factory")
    return type(node).__name__, {name: _shape(part) for name, part in parts if name not in ignored}


PROTOCOL_VERSION = version_of(Message, SamplingParams)
