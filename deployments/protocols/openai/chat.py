"""POST /v1/chat/completions"""

from lockstep.deployments.frontend.errors import naming_the_field
from lockstep.deployments.frontend.served_model import ServedModel
from lockstep.deployments.protocols.openai.body import Json
from lockstep.deployments.protocols.openai.call import Call, requests_for
from lockstep.deployments.protocols.openai.constraints import constrain
from lockstep.deployments.protocols.openai.logprobs import chat_logprobs
from lockstep.deployments.protocols.openai.schema import ChatBody
from lockstep.deployments.protocols.openai.tools import ToolUse
from lockstep.engine.errors import RequestError
from lockstep.engine.request import Request
from lockstep.engine.text.reply import Delta


class Chat(Call):
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(
        self,
        model: ServedModel,
        body: ChatBody,
        requests: list[Request],
        headers: dict[str, str],
        tools: ToolUse | None,
    ) -> None:
        super().__init__(model, body, requests, headers)
        self.body = body
        self._tools = tools

    @classmethod
    async def prepare(cls, model: ServedModel, body: ChatBody) -> "Chat":
        if body.top_logprobs and not body.logprobs:
            raise RequestError("top_logprobs needs logprobs to be true", "top_logprobs")
        tools = ToolUse.of(model, body)
        must_fit = not body.truncate_prompt_tokens
        prompt = await body.encode(model, with_tools=tools is not None, must_fit=must_fit)
        if tools:
            tools.follow(prompt)
        settings = body.settings(body.top_logprobs if body.logprobs else None)
        settings["stop"] = [*body.stop, *model.input_processor.chat.stop_strings]
        if body.max_completion_tokens is not None:
            settings["max_tokens"] = body.max_completion_tokens
        with naming_the_field(body.spellings):
            params = model.params(settings)
            params, headers = await constrain(model, body, params, tools)
            requests = requests_for(model, body, prompt, params, "messages")
        return cls(model, body, requests, headers, tools)

    def opening(self) -> list[Json]:
        role = {"role": "assistant", "content": "", "refusal": None}
        return [
            {"index": index, "delta": role, "logprobs": None, "finish_reason": None}
            for index in range(self.body.n)
        ]

    def whole(self, choices: list[Json]) -> Json:
        """As in vLLM, the one prompt's scores stand beside the choices."""
        scores, *_ = [choice.pop("prompt_logprobs", None) for choice in choices]
        return super().whole(choices) | ({"prompt_logprobs": scores} if scores else {})

    def content(self, index: int, delta: Delta, is_first: bool) -> Json:
        logprobs = chat_logprobs(delta.tokens, self.model.tokenizer) if self.body.logprobs else None
        content: Json = {"logprobs": logprobs}
        message: Json = {"content": delta.text}
        if self._tools:
            message = self._tools.message(index, delta)
            content["finish_reason"] = self._tools.finish_reason(index, delta)
        if self.body.stream:
            return {"delta": message} | content
        return {"message": {"role": "assistant", "refusal": None} | message} | content
