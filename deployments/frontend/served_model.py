"""One model, as one call sees it. Protocol adapters speak to this and to nothing below it."""

import asyncio
from dataclasses import replace
from functools import partial
from typing import Any

from lockstep.deployments.frontend.context import RequestContext
from lockstep.deployments.frontend.errors import WrongTaskError
from lockstep.deployments.frontend.generation import Generation
from lockstep.deployments.frontend.media import load_images
from lockstep.deployments.frontend.replies import require_text_within_limit
from lockstep.deployments.pacing import offload, paced
from lockstep.deployments.routing.model_version import ModelVersion
from lockstep.deployments.routing.router import Router
from lockstep.engine.chat.prompt import ChatPrompt, encode_chat, prepare_chat
from lockstep.engine.chat.request import ChatRequest
from lockstep.engine.limits import ModelLimits
from lockstep.engine.pooling import PoolingProcessor
from lockstep.engine.request import Request, SamplingParams, Task, number_repeats
from lockstep.engine.text.detokenizer import Detokenizer
from lockstep.engine.text.reply import with_control_stops
from lockstep.engine.text.rules import grammar_from

# As many tokens as take about a millisecond.
_DECODED_AT_ONCE = 2**11
_COMPARED_AT_ONCE = 2**16

_ROUTES_BY_TASK = {
    "generate": "it writes text, at /v1/chat/completions, /v1/completions, /v1/responses "
    "and /v1/messages",
    "embed": "it embeds text, at /v1/embeddings, and compares texts, at /v1/rerank and /v1/score",
    "score": "it scores a query with documents, at /v1/rerank and /v1/score",
}


class ServedModel:
    """One version of a model, with the limits that all its groups share, for the span of a call."""

    def __init__(
        self,
        router: Router,
        version: ModelVersion,
        limits: ModelLimits,
        request_context: RequestContext,
        adapter: tuple[str, str] | None = None,
    ) -> None:
        """`adapter` is its name and its digest."""
        self.name, self._adapter = adapter or (router.config.name, "")
        self.limits = limits
        self.tokenizer = version.input_processor.tokenizer
        self.request_context = request_context
        self._inputs = version.input_processor
        self._router = router
        self._version = version

    @property
    def chat_template(self) -> str | None:
        return self._inputs.chat.source if self._inputs.chat else None

    def params(self, settings: dict[str, Any]) -> SamplingParams:
        """`settings` over the server's sampling defaults, of which a beam search takes none."""
        defaults = self._inputs.defaults if settings.get("beam_width", 1) == 1 else {}
        return with_control_stops(SamplingParams(**defaults | settings), self.tokenizer)

    async def encode(
        self, text: str, field: str, add_special_tokens: bool | None = None, must_fit: bool = False
    ) -> list[int]:
        length = self.limits.max_model_len
        return await self._inputs.from_text(text, add_special_tokens, length, field, must_fit)

    async def encode_chat(self, request: ChatRequest) -> list[int]:
        request = await self._with_images(request)
        return await self._inputs.from_chat(encode_chat, request, self.limits.max_model_len)

    async def prepare_chat(self, request: ChatRequest, must_fit: bool = True) -> ChatPrompt:
        self.check_rates()
        request = await self._with_images(request)
        prepare = partial(prepare_chat, compile_grammar=self._compile)
        return await self._inputs.from_chat(prepare, request, self.limits.max_model_len, must_fit)

    def check(self, request: Request, prompt_field: str) -> None:
        """Refuse here, before any stream opens, whatever the engine would refuse."""
        self.limits.check(request, prompt_field)

    def check_rates(self) -> None:
        """`generate` does it. Do it sooner too, where preparing a call is costly."""
        self.request_context.rate_limits.check(self.request_context.rights)

    async def check_grammar(self, params: SamplingParams, field: str) -> None:
        if params.grammar:
            with grammar_from(field):
                await asyncio.to_thread(self._compile, params.grammar)

    async def decode(self, tokens: list[int], field: str, skip_special_tokens: bool) -> str:
        skipped = self.tokenizer.control_ids if skip_special_tokens else frozenset()
        detokenizer, pieces, characters = Detokenizer(self.tokenizer, skipped), [], 0
        async for start in paced(range(0, len(tokens), _DECODED_AT_ONCE)):
            self.limits.check_ids(piece := tokens[start : start + _DECODED_AT_ONCE], field)
            pieces.append("".join(map(detokenizer.add, piece)))
            require_text_within_limit(characters := characters + len(pieces[-1]), field)
        return "".join([*pieces, detokenizer.finish()])

    async def number_repeats(self, requests: list[Request]) -> list[Request]:
        tokens = sum(len(request.prompt) for request in requests)
        return await offload(partial(number_repeats, requests), tokens > _COMPARED_AT_ONCE)

    def generate(self, requests: list[Request]) -> Generation:
        """Starts the work, unless the key or the queue forbids. It ends with the call at latest."""
        tenant, rights = self.request_context.tenant, self.request_context.rights
        if any(each.params.priority < 0 for each in requests):
            rights.require_admin("a priority below 0", "priority")
        self.check_rates()
        self._router.admit(rights.name)
        # A tenant has a fixed length, so no salt can pass for another tenant's.
        salted = [
            replace(
                each,
                cache_salt=tenant + each.cache_salt,
                key_name=rights.name,
                adapter=self._adapter,
            )
            for each in requests
        ]
        generation = Generation(
            self._router, self._version, salted, self.request_context, self.name
        )
        self.request_context.cleanup.callback(generation.close)
        return generation

    @property
    def pooling(self) -> PoolingProcessor:
        assert self._inputs.pooling
        return self._inputs.pooling

    async def pool(self, requests: list[Request]) -> list[bytes]:
        """Each request's vector."""
        generation = self.generate(requests)
        async for _ in generation.stream():
            pass
        return [reply.vector for reply in generation.replies]

    def require(self, task: Task) -> None:
        if not self.limits.can(task):
            advice = _ROUTES_BY_TASK[self.limits.task]
            raise WrongTaskError(f"{self.name} cannot {task}: {advice}", "model")

    async def _with_images(self, request: ChatRequest) -> ChatRequest:
        if not ((urls := request.image_urls) and (loader := self._inputs.images)):
            return request
        return replace(request, images=await load_images(urls, loader, self._router.config))

    def _compile(self, grammar: str) -> None:
        self._version.grammars.compile(grammar)
