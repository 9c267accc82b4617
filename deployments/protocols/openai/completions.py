"""POST /v1/completions: prompts that take no chat template."""

import asyncio
from collections.abc import Sequence

from lockstep.deployments.frontend.errors import naming_the_field
from lockstep.deployments.frontend.served_model import ServedModel
from lockstep.deployments.pacing import paced
from lockstep.deployments.protocols.body import Json
from lockstep.deployments.protocols.openai.call import Call, requests_for
from lockstep.deployments.protocols.openai.logprobs import completion_logprobs
from lockstep.deployments.protocols.openai.schema import MAX_PROMPTS, CompletionBody
from lockstep.engine.errors import RequestError
from lockstep.engine.request import Request
from lockstep.engine.text.reply import Delta
from lockstep.engine.text.rules import grammar_of

_DEFAULT_MAX_TOKENS = 16


class Completion(Call):
    """One call for the completions of one prompt or many."""

    id_prefix = "cmpl"
    whole_object = chunk_object = "text_completion"

    def __init__(
        self,
        model: ServedModel,
        body: CompletionBody,
        requests: list[Request],
        unenforced: Sequence[str],
    ) -> None:
        self.body = body
        super().__init__(model, body, requests, unenforced)
        self._echoed_characters = [0] * len(requests)

    @classmethod
    async def prepare(cls, model: ServedModel, body: CompletionBody) -> "Completion":
        return cls(model, body, *await cls.requests_of(model, body))

    @staticmethod
    async def requests_of(
        model: ServedModel, body: CompletionBody
    ) -> tuple[list[Request], Sequence[str]]:
        """With what its schema asks for and will not get."""
        if (choices := len(body.prompt) * body.width) > MAX_PROMPTS:
            field = body.width_field
            raise RequestError(
                f"the prompts and {field} make {choices} choices, over {MAX_PROMPTS}", field
            )
        settings = {"max_tokens": _DEFAULT_MAX_TOKENS} | body.settings(body.logprobs)
        if body.echo and body.logprobs is not None:
            settings["prompt_logprobs"] = max(body.logprobs, body.prompt_logprobs or 0)
        requests: list[Request] = []
        must_fit = not body.truncate_prompt_tokens
        with naming_the_field(body.spellings):
            params = model.params(settings)
            if rule := await asyncio.to_thread(body.structure.rule) if body.structure else None:
                params = params.model_copy(update={"grammar": grammar_of(rule.text)})
                await model.check_grammar(params, body.grammar_field)
            async for number, prompt in paced(enumerate(body.prompt)):
                field = f"prompt[{number}]" if len(body.prompt) > 1 else "prompt"
                if isinstance(prompt, str):
                    prompt = await model.encode(prompt, field, body.add_special_tokens, must_fit)
                elif body.add_special_tokens:
                    raise RequestError("token ids are used as they are", "add_special_tokens")
                requests += requests_for(model, body, prompt, params, field)
        return await model.number_repeats(requests), rule.unenforced if rule else ()

    @property
    def entries_per_prompt_token(self) -> int:
        scores = 0 if self.body.logprobs is None else 1 + self.body.logprobs
        return super().entries_per_prompt_token + self.body.echo * (1 + scores)

    def content(self, index: int, delta: Delta, is_first: bool) -> Json:
        shown = Delta()
        if self.body.echo and is_first:
            prompt = self.body.prompt[index // self.body.requests_per_prompt]
            typed = prompt if isinstance(prompt, str) else None
            is_verbatim = (
                typed is not None
                and self.body.logprobs is None
                and not self.body.truncate_prompt_tokens
            )
            shown = Delta(str(typed)) if is_verbatim else self.generation.replies[index].echo(typed)
            self._echoed_characters[index] = len(shown.text)
        logprobs = None
        if self.body.logprobs is not None:
            start = self._echoed_characters[index]
            logprobs = completion_logprobs(
                shown.tokens,
                delta.tokens,
                start,
                self.body.logprobs,
                self.model.tokenizer,
                self.body.return_tokens_as_token_ids,
            )
        text = shown.text + delta.text
        return {"text": text, "logprobs": logprobs, "finish_reason": delta.finish_reason}
