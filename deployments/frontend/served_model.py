"""One model, as one call sees it. Protocol adapters speak to this and to nothing below it."""

import asyncio
from dataclasses import replace
from functools import partial
from typing import Any

from lockstep.deployments.frontend.context import RequestContext
from lockstep.deployments.frontend.errors import naming_the_field
from lockstep.deployments.frontend.generation import Generation
from lockstep.deployments.frontend.replies import require_text_within_limit
from lockstep.deployments.pacing import offload, paced
from lockstep.deployments.routing.model_version import ModelVersion
from lockstep.deployments.routing.router import Router
from lockstep.engine.limits import ModelLimits
from lockstep.engine.request import Request, SamplingParams, number_repeats
from lockstep.engine.text.detokenizer import Detokenizer
from lockstep.engine.text.reply import with_control_stops

# As many tokens as take about a millisecond.
_DECODED_AT_ONCE = 2**11
_COMPARED_AT_ONCE = 2**16


class ServedModel:
    def __init__(
        self,
        router: Router,
        version: ModelVersion,
        limits: ModelLimits,
        request_context: RequestContext,
    ) -> None:
        self.name = router.config.name
        self.limits = limits
        self.input_processor = version.input_processor
        self.tokenizer = version.input_processor.tokenizer
        self.request_context = request_context
        self._router = router
        self._version = version

    def params(self, settings: dict[str, Any]) -> SamplingParams:
        """A beam search does not sample, so it takes none of the server's sampling defaults."""
        defaults = self.input_processor.defaults if settings.get("beam_width", 1) == 1 else {}
        return with_control_stops(SamplingParams(**defaults | settings), self.tokenizer)

    def check(self, request: Request, prompt_field: str) -> None:
        """Refuse here, before any stream opens, whatever the engine would refuse."""
        self.limits.check(request, prompt_field)

    async def check_grammar(self, params: SamplingParams, field: str) -> None:
        if params.grammar:
            with naming_the_field({"grammar": field}):
                await asyncio.to_thread(self._version.grammars.compile, params.grammar)

    async def decode(self, tokens: list[int], field: str, skip_special_tokens: bool) -> str:
        skipped = self.tokenizer.control_ids if skip_special_tokens else frozenset()
        detokenizer, pieces, characters = Detokenizer(self.tokenizer, skipped), [], 0
        async for start in paced(range(0, len(tokens), _DECODED_AT_ONCE)):
            self.limits.check_ids(batch := tokens[start : start + _DECODED_AT_ONCE], field)
            pieces.append("".join(map(detokenizer.add, batch)))
            require_text_within_limit(characters := characters + len(pieces[-1]), field)
        return "".join([*pieces, detokenizer.finish()])

    async def number_repeats(self, requests: list[Request]) -> list[Request]:
        tokens = sum(len(request.prompt) for request in requests)
        return await offload(partial(number_repeats, requests), tokens > _COMPARED_AT_ONCE)

    def generate(self, requests: list[Request]) -> Generation:
        """Starts the work, or refuses it if the queue is full. It ends with the call at latest."""
        self._router.admit()
        # A tenant has a fixed length, so no salt can pass for another tenant's.
        tenant = self.request_context.tenant
        salted = [replace(each, cache_salt=tenant + each.cache_salt) for each in requests]
        generation = Generation(self._router, self._version, salted, self.request_context)
        self.request_context.on_leaving.callback(generation.close)
        return generation
