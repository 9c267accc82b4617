"""One model as a gateway sees it. Protocol adapters speak to this and to nothing below it."""

import asyncio
import time
from typing import Any

from lockstep.deployments.config import ModelConfig
from lockstep.deployments.generation import Generation
from lockstep.deployments.http import naming_the_field
from lockstep.deployments.prompts import Prompter
from lockstep.deployments.router import Router
from lockstep.engine.errors import UnavailableError
from lockstep.engine.limits import ModelLimits
from lockstep.engine.request import Request, SamplingParams
from lockstep.engine.text.detokenizer import decode
from lockstep.engine.text.grammars import Grammars
from lockstep.engine.text.reply import with_control_stops


class ServedModel:
    def __init__(self, config: ModelConfig) -> None:
        self.name = config.name
        self.created = int(time.time())
        self.prompter = Prompter(config)
        self.tokenizer = self.prompter.tokenizer
        self._grammars = Grammars(self.tokenizer, self.prompter.checkpoint.end_tokens)
        self.router = Router(self.name, config.replicas)
        self._seats_for_one_call = max(1, config.max_num_seqs // 2)  # others are served meanwhile

    @property
    def is_ready(self) -> bool:
        return bool(self.router.links)

    @property
    def limits(self) -> ModelLimits:
        """Those of the group with the shortest context, so that any group can take a request."""
        if not self.is_ready:
            raise UnavailableError(f"no replica of {self.name} is ready")
        return min(
            (link.info.limits for link in self.router.links), key=lambda each: each.max_model_len
        )

    def params(self, settings: dict[str, Any]) -> SamplingParams:
        return with_control_stops(
            SamplingParams(**self.prompter.defaults | settings), self.tokenizer
        )

    def check(self, request: Request, prompt_field: str) -> None:
        """Refuse here, before any stream opens, whatever the engine would refuse."""
        self.limits.check(request, prompt_field)

    async def check_grammar(self, params: SamplingParams, field: str) -> None:
        if params.grammar:
            with naming_the_field({"grammar": field}):
                await asyncio.to_thread(self._grammars.compile, params.grammar)

    async def decode(self, tokens: list[int], field: str, skip_special_tokens: bool) -> str:
        self.limits.check_ids(tokens, field)
        skipped = self.tokenizer.control_ids if skip_special_tokens else frozenset()
        return await asyncio.to_thread(decode, self.tokenizer, tokens, skipped)

    def generate(self, requests: list[Request]) -> Generation:
        return Generation(self.router, self.tokenizer, requests, self._seats_for_one_call)
