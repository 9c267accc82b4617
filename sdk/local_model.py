"""A model loaded in child processes of a script, with no server and no Ray."""

import logging
from collections.abc import Iterator
from dataclasses import replace
from queue import SimpleQueue
from typing import NamedTuple

from lockstep.engine.checkpoint.draft import open_draft
from lockstep.engine.checkpoint.metadata import Checkpoint
from lockstep.engine.client.process import EngineProcess
from lockstep.engine.config import EngineConfig
from lockstep.engine.errors import UnavailableError
from lockstep.engine.request import Output, Request
from lockstep.engine.text.reply import Delta, Reply

logger = logging.getLogger(__name__)


class Progress(NamedTuple):
    """What a request has gained, or why it alone has failed."""

    number: int  # among the requests
    reply: Reply
    delta: Delta
    error: Exception | None


class LocalModel:
    """It may be used from several threads at once."""

    def __init__(self, config: EngineConfig, checkpoint: Checkpoint, cache: str | None) -> None:
        """`cache` is the hub's folder."""
        logger.info("Loading %s on %d rank(s)", config.model, config.world_size)
        pinned = {"model": str(checkpoint.folder), "tokenizer": str(checkpoint.tokenizer_file)}
        draft = open_draft(config, checkpoint, weights=True, cache=cache)
        if draft and config.draft_model:
            pinned["draft_model"] = str(draft.format.folder)
        self._tokenizer = checkpoint.tokenizer
        self._engine = EngineProcess(config.model_copy(update=pinned))
        self.limits, self.load_adapter = self._engine.limits, self._engine.load_adapter
        logger.info("Loaded. Kernels: %s", self._engine.description)

    def fitted(self, request: Request) -> Request:
        """`request`, with `max_tokens` cut to the room that the context leaves."""
        room = max(1, self.limits.max_model_len - len(request.prompt))
        if (request.params.max_tokens or 0) <= room:
            return request
        return replace(request, params=request.params.model_copy(update={"max_tokens": room}))

    def stream(self, requests: list[Request]) -> Iterator[Progress]:
        """Dropping the iterator cancels the rest."""
        outputs: SimpleQueue[Output] = SimpleQueue()
        unfinished = {
            each.id: (index, Reply(self._tokenizer, each)) for index, each in enumerate(requests)
        }
        try:
            self._engine.submit(requests, outputs.put)
            while unfinished:
                if (output := outputs.get()).is_empty or output.request_id not in unfinished:
                    continue
                if isinstance(output.error, UnavailableError):
                    raise output.error
                index, reply = unfinished[output.request_id]
                delta = Delta() if output.error else reply.add(output)
                if output.error or delta.finish_reason:
                    del unfinished[output.request_id]
                    self._engine.cancel([output.request_id])  # it knows nothing of stop words
                yield Progress(index, reply, delta, output.error)
        finally:
            self._engine.cancel(list(unfinished))

    def close(self) -> None:
        self._engine.close()
