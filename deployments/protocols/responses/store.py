"""Stored responses, in storage that all of a server's gateways share."""

import asyncio
import secrets
import time
from typing import Any, NamedTuple, Protocol

from pydantic_core import from_json, to_json

from lockstep.deployments.frontend.errors import NotFoundError
from lockstep.engine.errors import RequestError

MAX_STORED_BYTES = 256 * 2**20
MAX_STORED_RESPONSES = 10_000
MAX_CONVERSATION_BYTES = 80 * 2**20  # with pictures. A template may drop items: context is no bound
_SWEEP_S = 60
_SWEEPS_TO_FILL = 16  # a gateway that stores this share of either limit sweeps at once
_TIME_DIGITS = 11  # hexadecimal, of milliseconds
_ENTRY, _INDEX = "response/", "response-index/"


class Storage(Protocol):
    """Bytes by key. Each call blocks."""

    def get(self, key: str) -> bytes | None: ...
    def put(self, key: str, value: bytes) -> None: ...
    def delete_all(self, prefix: str) -> None: ...
    def keys(self, prefix: str) -> list[str]: ...


class Stored(NamedTuple):
    response: dict[str, Any]
    conversation: list[Any]  # the items that led to it, without its instructions


def fresh_response_id() -> str:
    """An id that sorts by its time of making."""
    return f"resp_{time.time_ns() // 10**6:0{_TIME_DIGITS}x}{secrets.token_hex(12)}"


class ResponseStore:
    """Keeps responses until they expire, or until newer ones need the room.

    An index key holds each one's id and size, so that any gateway can sweep from the keys alone.
    """

    def __init__(self, storage: Storage) -> None:
        self.lifetime_s = 0.0
        self._storage = storage
        self._unswept_share = 0.0  # of the limits

    async def put(self, tenant: str, stored: Stored) -> None:
        await asyncio.to_thread(self._put, tenant, stored)

    async def get(self, tenant: str, response_id: str, field: str) -> Stored:
        found = await asyncio.to_thread(self._get, tenant, response_id[:80])
        if not found or self._has_expired(response_id):
            raise NotFoundError(
                f"{field}: there is no response {response_id[:80]!r}: it may have expired", field
            )
        return found

    async def delete(self, response_id: str) -> None:
        await asyncio.to_thread(self._delete, response_id)

    async def keep_sweeping(self) -> None:
        while True:
            await asyncio.sleep(_SWEEP_S)
            await asyncio.to_thread(self._sweep)

    def _put(self, tenant: str, stored: Stored) -> None:
        response_id, value = stored.response["id"], to_json(stored)
        if len(value) > MAX_CONVERSATION_BYTES:
            raise RequestError(
                f"store: the conversation is over {MAX_CONVERSATION_BYTES} bytes", "store"
            )
        self._storage.put(f"{_INDEX}{response_id}/{len(value)}", b"")
        self._storage.put(f"{_ENTRY}{response_id}/{tenant}", value)
        self._unswept_share += max(len(value) / MAX_STORED_BYTES, 1 / MAX_STORED_RESPONSES)
        if self._unswept_share >= 1 / _SWEEPS_TO_FILL:
            self._sweep()

    def _get(self, tenant: str, response_id: str) -> Stored | None:
        is_an_id = response_id.replace("_", "").isalnum()
        value = self._storage.get(f"{_ENTRY}{response_id}/{tenant}") if is_an_id else None
        return Stored(*from_json(value)) if value else None

    def _delete(self, response_id: str) -> None:
        for prefix in _ENTRY, _INDEX:
            self._storage.delete_all(f"{prefix}{response_id}/")

    def _sweep(self) -> None:
        self._unswept_share, kept_bytes = 0, 0
        for count, key in enumerate(sorted(self._storage.keys(_INDEX), reverse=True), start=1):
            _, response_id, size = key.split("/")
            kept_bytes += int(size)
            is_over = kept_bytes > MAX_STORED_BYTES or count > MAX_STORED_RESPONSES
            if is_over or self._has_expired(response_id):
                self._delete(response_id)

    def _has_expired(self, response_id: str) -> bool:
        made_ms = int(response_id.removeprefix("resp_")[:_TIME_DIGITS], 16)
        return time.time() > made_ms / 1000 + self.lifetime_s
