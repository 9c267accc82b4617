"""The requests of one API call, from submission to their last piece of text."""

import asyncio
from collections.abc import AsyncGenerator

from lockstep.deployments.router import Router
from lockstep.engine.request import Output, Request
from lockstep.engine.text.reply import Delta, Reply
from lockstep.engine.text.tokenizer import Tokenizer


class Generation:
    """Nothing runs until `stream` is read, and closing the stream cancels what still does."""

    def __init__(
        self, router: Router, tokenizer: Tokenizer, requests: list[Request], width: int
    ) -> None:
        """At most `width` requests are with the engine at once."""
        self.replies = [Reply(tokenizer, request) for request in requests]
        self._router = router
        self._width = width
        self._arrived: list[Output] = []
        self._has_news = asyncio.Event()

    async def stream(self) -> AsyncGenerator[dict[int, Delta]]:
        """Yield, by reply, all that is new. A slow reader gets fewer and larger deltas."""
        link = self._router.pick()  # one group, so that choices share their prompt's cache
        unfinished = {reply.request.id: index for index, reply in enumerate(self.replies)}
        submitted = 0
        try:
            while unfinished:
                due = len(self.replies) - len(unfinished) + self._width
                for reply in self.replies[submitted:due]:
                    link.submit(reply.request, self._receive)
                submitted = due
                await self._has_news.wait()
                self._has_news.clear()
                outputs, self._arrived = self._arrived, []
                deltas: dict[int, Delta] = {}
                for output in outputs:
                    if (index := unfinished.get(output.request_id)) is None:
                        continue
                    delta = self.replies[index].add(output)
                    if delta.tokens or delta.finish_reason:
                        deltas.setdefault(index, Delta()).extend(delta)
                    if delta.finish_reason:
                        del unfinished[output.request_id]
                        link.cancel(output.request_id)  # the engine knows nothing of stop strings
                if deltas:
                    yield deltas
        finally:
            for request_id in unfinished:
                link.cancel(request_id)

    async def complete(self) -> list[Delta]:
        wholes = [Delta() for _ in self.replies]
        async for deltas in self.stream():
            for index, delta in deltas.items():
                wholes[index].extend(delta)
        return wholes

    def _receive(self, output: Output) -> None:
        self._arrived.append(output)
        self._has_news.set()
