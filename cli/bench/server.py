"""Times a workload against an OpenAI-compatible server."""

import asyncio
import json
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

import aiohttp

from lockstep.cli.bench.workloads import Timing, Workload
from lockstep.engine.errors import LockstepError


class Server:
    def __init__(self, url: str, model: str | None, api_key: str | None) -> None:
        self.name = (url if "://" in url else f"http://{url}").rstrip("/").removesuffix("/v1")
        self._headers = {"Authorization": f"Bearer {api_key}"} if api_key else {}
        self._model = model or asyncio.run(self._first_model())

    def run(self, workload: Workload) -> list[Timing]:
        async def all_clients() -> list[Timing]:
            async with self._session() as session:
                streams = (self._stream(session, prompt, workload) for prompt in workload.prompts())
                return await asyncio.gather(*streams)

        return asyncio.run(all_clients())

    async def _first_model(self) -> str:
        async with self._session() as session, session.get(f"{self.name}/v1/models") as response:
            await self._require_success(response)
            return str((await response.json())["data"][0]["id"])

    async def _stream(
        self, session: aiohttp.ClientSession, prompt: list[int], workload: Workload
    ) -> Timing:
        body = {
            "model": self._model,
            "prompt": prompt,
            "max_tokens": workload.output_tokens,
            "temperature": 0,
            "ignore_eos": True,
            "stream": True,
            "stream_options": {"include_usage": True},
        }
        arrivals: list[float] = []
        usage: dict[str, Any] = {}
        sent = time.perf_counter()
        async with session.post(f"{self.name}/v1/completions", json=body) as response:
            await self._require_success(response)
            async for line in response.content:
                if not line.startswith(b"data:") or line[5:].strip() == b"[DONE]":
                    continue
                chunk = json.loads(line[5:])
                if "error" in chunk:
                    raise LockstepError(f"{self.name} failed mid-stream: {chunk['error']}")
                if chunk.get("choices"):
                    arrivals.append(time.perf_counter())
                usage = chunk.get("usage") or usage
        if (written := usage.get("completion_tokens")) != workload.output_tokens or not arrivals:
            raise LockstepError(
                f"{self.name} reported {written} tokens, not {workload.output_tokens}: "
                "it must honour ignore_eos and stream_options.include_usage"
            )
        return Timing(sent, arrivals[0], arrivals[-1])

    @asynccontextmanager
    async def _session(self) -> AsyncIterator[aiohttp.ClientSession]:
        timeout = aiohttp.ClientTimeout(sock_connect=10, sock_read=600)
        try:
            async with aiohttp.ClientSession(headers=self._headers, timeout=timeout) as session:
                yield session
        except (aiohttp.ClientError, ValueError, LookupError) as error:
            raise LockstepError(
                f"{self.name} did not answer as an OpenAI server: {error}"
            ) from error

    async def _require_success(self, response: aiohttp.ClientResponse) -> None:
        if not response.ok:
            raise LockstepError(
                f"{response.url} answered {response.status}: {(await response.text())[:500]}"
            )
