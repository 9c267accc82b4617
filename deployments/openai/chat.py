"""POST /v1/chat/completions"""

from lockstep.deployments.http import naming_the_field
from lockstep.deployments.openai.call import Call, Json
from lockstep.deployments.openai.logprobs import chat_logprobs
from lockstep.deployments.openai.schema import ChatBody
from lockstep.deployments.served_model import ServedModel
from lockstep.engine.errors import RequestError
from lockstep.engine.request import Request
from lockstep.engine.text.reply import Delta


class Chat(Call):
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(self, model: ServedModel, body: ChatBody, requests: list[Request]) -> None:
        super().__init__(model, body, requests)
        self.body = body

    @classmethod
    async def prepare(cls, model: ServedModel, body: ChatBody) -> "Chat":
        if body.top_logprobs and not body.logprobs:
            raise RequestError("top_logprobs needs logprobs to be true", "top_logprobs")
        if body.add_generation_prompt and body.continue_final_message:
            raise RequestError(
                "continue_final_message and add_generation_prompt cannot both be true",
                "continue_final_message",
            )
        settings = body.settings() | {"logprobs": body.top_logprobs if body.logprobs else None}
        settings["stop"] = [*body.stop, *model.prompter.chat_stop_strings]
        if body.max_completion_tokens is not None:
            settings["max_tokens"] = body.max_completion_tokens
        prompt = await model.prompter.from_messages(
            [message.model_dump(exclude_none=True) for message in body.messages],
            model.limits.max_model_len,
            add_generation_prompt=body.add_generation_prompt is not False
            and not body.continue_final_message,
            continue_final_message=body.continue_final_message,
            add_special_tokens=body.add_special_tokens,
            variables=body.chat_template_kwargs,
        )
        params = model.params(settings)
        await model.check_grammar(params, body.grammar_field)
        requests = [
            Request(prompt, params, choice, cache_salt=body.cache_salt) for choice in range(body.n)
        ]
        is_renamed = body.max_completion_tokens is not None
        with naming_the_field({"max_tokens": "max_completion_tokens"} if is_renamed else {}):
            model.check(requests[0], "messages")
        return cls(model, body, requests)

    def opening(self) -> list[Json]:
        role = {"role": "assistant", "content": ""}
        return [
            {"index": index, "delta": role, "logprobs": None, "finish_reason": None}
            for index in range(self.body.n)
        ]

    def content(self, index: int, delta: Delta, is_first: bool) -> Json:
        logprobs = chat_logprobs(delta.tokens, self.model.tokenizer) if self.body.logprobs else None
        if self.body.stream:
            return {"delta": {"content": delta.text}, "logprobs": logprobs}
        return {"message": {"role": "assistant", "content": delta.text}, "logprobs": logprobs}
