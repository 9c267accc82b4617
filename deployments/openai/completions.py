"""POST /v1/completions"""

from lockstep.deployments.openai.call import Call, Json
from lockstep.deployments.openai.logprobs import completion_logprobs
from lockstep.deployments.openai.schema import MAX_PROMPTS, CompletionBody
from lockstep.deployments.served_model import ServedModel
from lockstep.engine.errors import RequestError
from lockstep.engine.request import Request
from lockstep.engine.text.reply import Delta, PlacedToken

_DEFAULT_MAX_TOKENS = 16


class Completion(Call):
    id_prefix = "cmpl"
    whole_object = chunk_object = "text_completion"

    def __init__(self, model: ServedModel, body: CompletionBody, requests: list[Request]) -> None:
        super().__init__(model, body, requests)
        self.body = body
        self._echoed_characters = [0] * len(requests)

    @classmethod
    async def prepare(cls, model: ServedModel, body: CompletionBody) -> "Completion":
        if (choices := len(body.prompt) * body.n) > MAX_PROMPTS:
            raise RequestError(f"the prompts and n make {choices} choices, over {MAX_PROMPTS}", "n")
        logprobs = {
            "logprobs": body.logprobs,
            "prompt_logprobs": body.logprobs if body.echo else None,
        }
        params = model.params({"max_tokens": _DEFAULT_MAX_TOKENS} | body.settings() | logprobs)
        requests = []
        for prompt in body.prompt:
            if isinstance(prompt, str):
                prompt = await model.prompter.from_text(prompt, body.add_special_tokens)
            elif body.add_special_tokens:
                raise RequestError("token ids are used as they are", "add_special_tokens")
            requests += model.requests(prompt, params, body.n, body.cache_salt, "prompt")
        return cls(model, body, requests)

    def content(self, index: int, delta: Delta, is_first: bool) -> Json:
        shown = Delta()
        if self.body.echo and is_first:
            prompt = self.body.prompt[index // self.body.n]
            shown = self.generation.replies[index].echo(prompt if isinstance(prompt, str) else None)
            self._echoed_characters[index] = len(shown.text)
        logprobs = None
        if self.body.logprobs is not None:
            start = self._echoed_characters[index]
            generated = [PlacedToken(token, start + offset) for token, offset in delta.tokens]
            logprobs = completion_logprobs(shown.tokens + generated, self.model.tokenizer)
        return {"text": shown.text + delta.text, "logprobs": logprobs}
