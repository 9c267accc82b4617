"""What completions and chat have in common: the envelope, usage, and the order of a stream."""

import time
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from itertools import starmap

from starlette.responses import Response

from lockstep.deployments.frontend.errors import Failure
from lockstep.deployments.frontend.replies import whole_replies
from lockstep.deployments.frontend.served_model import ServedModel
from lockstep.deployments.http.bodies import EventStream, event, events, json_response
from lockstep.deployments.http.json_writing import LazyList
from lockstep.deployments.http.notices import unenforced_header
from lockstep.deployments.pacing import offload
from lockstep.deployments.protocols.body import Json
from lockstep.deployments.protocols.openai.logprobs import prompt_logprobs
from lockstep.deployments.protocols.openai.schema import GenerationBody
from lockstep.engine.errors import RequestError
from lockstep.engine.request import Image, Request, SamplingParams
from lockstep.engine.text.reply import Delta

MAX_PROMPT_ENTRIES = 2_000_000
_INLINE_ENTRIES = 2000  # more are echoed, or parsed, on a thread


def requests_for(
    model: ServedModel,
    body: GenerationBody,
    prompt: list[int],
    params: SamplingParams,
    field: str,
    images: tuple[Image, ...] = (),
) -> list[Request]:
    """One prompt's requests, checked."""
    if kept := body.truncate_prompt_tokens:
        room = model.limits.max_model_len - (1 if params.max_tokens is None else params.max_tokens)
        if len(prompt) > (kept := max(1, room) if kept == -1 else kept) and images:
            raise RequestError("a prompt with images cannot be cut", "truncate_prompt_tokens")
        prompt = prompt[-kept:]
    requests = [
        Request(prompt, params, choice, cache_salt=body.cache_salt, images=images)
        for choice in range(body.requests_per_prompt)
    ]
    model.check(requests[-1], field)
    return requests


class Call(ABC):
    """One call and its answer. An `index` is a request's place: prompt by prompt, in order."""

    id_prefix: str
    whole_object: str
    chunk_object: str

    def __init__(
        self,
        model: ServedModel,
        body: GenerationBody,
        requests: list[Request],
        unenforced: Sequence[str],
    ) -> None:
        self.model = model
        self._body = body
        self._headers = unenforced_header(unenforced)
        self._prompt_entries = self.entries_per_prompt_token * sum(
            len(each.prompt) for each in requests
        )
        if self._prompt_entries > MAX_PROMPT_ENTRIES:
            raise RequestError(
                f"the reply would repeat {self._prompt_entries} prompt tokens and their scores, "
                f"over the limit of {MAX_PROMPT_ENTRIES}: send fewer prompts or choices at once",
                "n" if body.n > 1 else "prompt",
            )
        if body.picks_best and model.limits.logprobs_mode.endswith("logits"):
            raise RequestError(f"best_of cannot rank by {model.limits.logprobs_mode}", "best_of")
        session = None if body.session_id == -1 else str(body.session_id)
        model.request_context.id = body.request_id or session or model.request_context.id
        self.generation = model.generate(requests)
        self._begun: set[int] = set()
        self._heading = {
            "id": f"{self.id_prefix}-{model.request_context.id}",
            "object": self.chunk_object if body.stream else self.whole_object,
            "created": int(time.time()),
            "model": model.name,
            "seed": requests[0].params.seed,
        }

    @property
    def _envelope(self) -> Json:
        """With what has made the reply so far. Equal fingerprints promise equal bits."""
        version = self.model.request_context.weight_version
        fingerprint = f"{self.generation.fingerprint}-{version}"
        return self._heading | {"system_fingerprint": fingerprint, "weight_version": version}

    @abstractmethod
    def content(self, index: int, delta: Delta, is_first: bool) -> Json:
        """The fields of a choice that carry its text, log-probabilities and finish reason."""

    @property
    def entries_per_prompt_token(self) -> int:
        """How many times the reply mentions each token of a choice's prompt."""
        alternatives = self._body.prompt_logprobs
        return self._body.return_token_ids + (0 if alternatives is None else 1 + alternatives)

    def opening(self) -> list[Json]:
        """Choices to stream before any text."""
        return []

    def whole(self, choices: list[Json]) -> Json:
        numbered = [choice | {"index": number} for number, choice in enumerate(choices)]
        return self._envelope | {"choices": LazyList(numbered, batch=1), "usage": self.usage()}

    async def respond(self) -> Response:
        if self._body.stream:
            return EventStream(self._events(), self._headers)
        wholes = await whole_replies(self.generation)
        choices = await self._choices({index: wholes[index] for index in self._chosen()})
        return await json_response(self.whole(choices), self._headers)

    def _chosen(self) -> list[int]:
        """The replies to return. With `best_of`, each prompt's `n` of highest mean logprob."""
        replies, width = self.generation.replies, self._body.requests_per_prompt
        indices = list(range(len(replies)))
        if self._body.picks_best:
            means = [reply.logprob / max(1, len(reply.generated)) for reply in replies]
            indices.sort(key=lambda index: (index // width, -means[index]))
        return [index for place, index in enumerate(indices) if place % width < self._body.n]

    async def _events(self) -> AsyncGenerator[bytes]:
        # The opening leaves with the first text: a write of its own would delay that text.
        unsent = self.opening()
        try:
            async with aclosing(self.generation.stream()) as stream:
                async for deltas in stream:
                    unsent += await self._choices(deltas)
                    async for write in events(map(self.chunk, unsent)):
                        yield write
                    unsent = []
            last = {"choices": [], "usage": self.usage()}
            closing = (
                event(self._envelope | last) if self._body.stream_options.include_usage else b""
            )
        except Exception as error:
            closing = event(Failure.of(error).for_openai())
        yield closing + b"data: [DONE]\n\n"

    def chunk(self, choice: Json) -> Json:
        chunk, options = self._envelope | {"choices": [choice]}, self._body.stream_options
        if options.include_usage or options.continuous_usage_stats:
            chunk["usage"] = self.usage() if options.continuous_usage_stats else None
        return chunk

    async def _choices(self, deltas: dict[int, Delta]) -> list[Json]:
        entries = sum(len(delta.tokens) for delta in deltas.values())
        entries += self._prompt_entries * (not self._begun.issuperset(deltas))
        choices = starmap(self._choice, deltas.items())
        return await offload(lambda: list(choices), entries > _INLINE_ENTRIES)

    def _choice(self, index: int, delta: Delta) -> Json:
        is_first = index not in self._begun
        self._begun.add(index)
        reply = self.generation.replies[index]
        choice: Json = {"index": index, **self.content(index, delta, is_first)}
        choice["stop_reason"] = delta.stop_reason
        if (alternatives := self._body.prompt_logprobs) is not None:
            choice["prompt_logprobs"] = prompt_logprobs(
                reply.prompt_tokens, alternatives, self.model.tokenizer
            )
        if self._body.return_token_ids:
            choice["token_ids"] = LazyList(delta.tokens.ids)
            if is_first:
                choice["prompt_token_ids"] = LazyList(reply.request.prompt)
        return choice

    def usage(self) -> Json:
        replies = self.generation.replies
        first_choices = replies[:: self._body.requests_per_prompt]
        prompt = sum(len(reply.request.prompt) for reply in first_choices)
        completion = sum(len(reply.generated) for reply in replies)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            "prompt_tokens_details": {
                "cached_tokens": sum(reply.cached_tokens for reply in first_choices)
            },
        }
