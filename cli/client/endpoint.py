"""An OpenAI-compatible server, as its clients see it."""

import asyncio
import json
import os
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field
from typing import Any, TypeVar

import aiohttp

from lockstep.deployments.frontend.keys import KEY_VARIABLE
from lockstep.engine.errors import LockstepError

_TIMEOUT = aiohttp.ClientTimeout(sock_connect=10, sock_read=3600)
_QUERY_TIMEOUT = aiohttp.ClientTimeout(total=30)
_POLL_S = 0.1

Answer = TypeVar("Answer")


@dataclass(frozen=True)
class Endpoint:
    """A server's address and key, and the model to ask it for."""

    url: str  # without /v1
    api_key: str | None = field(default=None, repr=False)
    model: str = ""

    @classmethod
    def at(cls, url: str, api_key: str | None) -> "Endpoint":
        """From what a user typed. With no key, the first in the environment."""
        keys = (api_key or os.environ.get(KEY_VARIABLE, "")).replace(",", " ").split()
        url = (url if "://" in url else f"http://{url}").rstrip("/").removesuffix("/v1")
        return cls(url, next(iter(keys), None))

    @asynccontextmanager
    async def session(self) -> AsyncIterator[aiohttp.ClientSession]:
        try:
            async with aiohttp.ClientSession(
                headers={"Authorization": f"Bearer {self.api_key}"} if self.api_key else {},
                connector=aiohttp.TCPConnector(limit=0),
                timeout=_TIMEOUT,
                json_serialize=_compact_json,
            ) as session:
                yield session
        except (aiohttp.InvalidURL, aiohttp.NonHttpUrlClientError) as error:
            raise LockstepError(f"{self.url} is not a URL of the form http://HOST:PORT") from error
        except (aiohttp.ClientError, TimeoutError, ValueError, LookupError, TypeError) as error:
            if isinstance(getattr(error, "os_error", None), ConnectionRefusedError):
                raise LockstepError(f"{self.url} did not answer: no server is there") from error
            cause = str(error) or "it timed out"
            raise LockstepError(f"{self.url} did not answer as expected: {cause}") from error

    def first_model(self) -> str:
        return self.get("/v1/models", lambda listing: str(listing["data"][0]["id"]))

    def get(self, route: str, read: Callable[[Any], Answer]) -> Answer:
        """What `read` makes of the JSON. If it trips over it, this is some other kind of server."""

        async def ask() -> Answer:
            async with (
                self.session() as session,
                session.get(self.url + route, timeout=_QUERY_TIMEOUT) as response,
            ):
                await require_success(response)
                return read(await response.json())

        return asyncio.run(ask())

    def post(self, route: str, body: dict[str, Any]) -> Any:
        async def ask() -> Any:
            async with (
                self.session() as session,
                session.post(self.url + route, json=body) as response,
            ):
                await require_success(response)
                return await response.json()

        return asyncio.run(ask())

    def poll(self, route: str, while_: Callable[[], bool]) -> bool:
        """Asks until the route answers 200. False if the condition stops holding first."""

        async def ask() -> bool:
            async with self.session() as session:
                while while_():
                    with suppress(aiohttp.ClientError, TimeoutError):
                        async with session.get(self.url + route, timeout=_QUERY_TIMEOUT) as answer:
                            if answer.status == 200:
                                return True
                    await asyncio.sleep(_POLL_S)
            return False

        return asyncio.run(ask())

    async def stream(
        self, session: aiohttp.ClientSession, route: str, body: dict[str, Any]
    ) -> AsyncIterator[dict[str, Any]]:
        body = {"model": self.model, "stream": True} | body
        async with session.post(self.url + route, json=body) as response:
            await require_success(response)
            async for line in response.content:
                if line.startswith(b"data:") and line[5:].strip() != b"[DONE]":
                    if "error" in (chunk := json.loads(line[5:])):
                        raise LockstepError(f"{self.url} failed mid-stream: {error_text(chunk)}")
                    yield chunk


def _compact_json(body: Any) -> str:
    """JSON with only lone surrogates escaped: as ASCII, Chinese would take twice the bytes."""
    text = json.dumps(body, ensure_ascii=False, separators=(",", ":"))
    return text.encode(errors="backslashreplace").decode()


async def require_success(response: aiohttp.ClientResponse) -> None:
    if not response.ok:
        hint = f" (give --api-key, or set ${KEY_VARIABLE})" if response.status == 401 else ""
        cause = error_text(await body_of(response))
        raise LockstepError(f"{response.url} answered {response.status}: {cause}{hint}")


async def body_of(response: aiohttp.ClientResponse) -> Any:
    """JSON, or the text of a page such as a proxy sends."""
    text = await response.text(errors="replace")
    try:
        return json.loads(text)
    except ValueError:
        return text


def error_text(body: Any) -> str:
    """One printable line."""
    match body:
        case {"error": {"message": message}} | {"error": message}:
            body = message
    return "".join(filter(str.isprintable, " ".join(str(body)[:500].split())))
