"""POST /v1/chat/completions: OpenAI's adapter to the chat layer."""

import secrets
from collections import defaultdict

from lockstep.deployments.frontend.errors import naming_the_field
from lockstep.deployments.frontend.served_model import ServedModel
from lockstep.deployments.http.json_writing import LazyList
from lockstep.deployments.protocols.body import Json
from lockstep.deployments.protocols.openai.call import Call, requests_for
from lockstep.deployments.protocols.openai.logprobs import chat_logprobs
from lockstep.deployments.protocols.openai.schema import ChatBody, NamedTool
from lockstep.engine.chat.output import OutputParser
from lockstep.engine.chat.prompt import ChatPrompt
from lockstep.engine.chat.request import NamedToolChoice, ToolChoice
from lockstep.engine.chat.tools.parser import ToolCallDelta
from lockstep.engine.errors import RequestError
from lockstep.engine.request import Request
from lockstep.engine.text.reply import Delta


class Chat(Call):
    """One chat completion."""

    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(
        self, model: ServedModel, body: ChatBody, requests: list[Request], prompt: ChatPrompt
    ) -> None:
        super().__init__(model, body, requests, prompt.unenforced)
        self.body = body
        self._parsers = defaultdict[int, OutputParser](prompt.parser)

    @classmethod
    async def prepare(cls, model: ServedModel, body: ChatBody) -> "Chat":
        return cls(model, body, *await cls.requests_of(model, body))

    @staticmethod
    async def requests_of(model: ServedModel, body: ChatBody) -> tuple[list[Request], ChatPrompt]:
        if body.top_logprobs and not body.logprobs:
            raise RequestError("top_logprobs needs logprobs to be true", "top_logprobs")
        request = body.chat_request(
            tool_choice=_tool_choice(body),
            always_lists_tools=body.return_tokens_as_token_ids,
            parallel_tool_calls=body.parallel_tool_calls,
            structured_output=body.structure,
            separate_reasoning=True,
            thinking_token_budget=body.thinking_token_budget,
        )
        settings = body.settings(body.top_logprobs if body.logprobs else None)
        with naming_the_field(body.spellings):
            prompt = await model.prepare_chat(request, must_fit=not body.truncate_prompt_tokens)
            params = prompt.constrain(model.params(settings))
            requests = requests_for(
                model, body, prompt.token_ids, params, "messages", prompt.images
            )
        return requests, prompt

    def opening(self) -> list[Json]:
        role = {"role": "assistant", "content": "", "refusal": None}
        return [
            {"index": index, "delta": role, "logprobs": None, "finish_reason": None}
            for index in range(self.body.n)
        ]

    def whole(self, choices: list[Json]) -> Json:
        """The whole reply. As in vLLM, the one prompt's ids and scores stand beside the choices."""
        scores, *_ = [choice.pop("prompt_logprobs", None) for choice in choices]
        beside = {"prompt_logprobs": scores} if scores else {}
        return super().whole(choices) | beside | self._prompt_ids()

    def chunk(self, choice: Json) -> Json:
        return super().chunk(choice) | (self._prompt_ids() if "prompt_token_ids" in choice else {})

    def _prompt_ids(self) -> Json:
        prompt = self.generation.replies[0].request.prompt
        return {"prompt_token_ids": LazyList(prompt)} if self.body.return_token_ids else {}

    def content(self, index: int, delta: Delta, is_first: bool) -> Json:
        parsed = self._parsers[index].add(delta)
        message: Json = {"content": parsed.content}
        if calls := list(map(self._tool_call, parsed.tool_calls)):
            message = {"content": parsed.content or None, "tool_calls": calls}
        if parsed.reasoning and self.body.include_reasoning:
            message |= dict.fromkeys(["reasoning", "reasoning_content"], parsed.reasoning)
        # As at OpenAI and in vLLM, a call that `tool_choice` named ends with `stop`.
        is_named = parsed.finish_reason and isinstance(self.body.tool_choice, NamedTool)
        finish_reason = delta.finish_reason if is_named else parsed.finish_reason
        logprobs = (
            chat_logprobs(delta.tokens, self.model.tokenizer, self.body.return_tokens_as_token_ids)
            if self.body.logprobs
            else None
        )
        rest = {"logprobs": logprobs, "finish_reason": finish_reason}
        if self.body.stream:
            return {"delta": message} | rest
        return {"message": {"role": "assistant", "refusal": None} | message} | rest

    def usage(self) -> Json:
        reasoned = sum(parser.reasoning_tokens for parser in self._parsers.values())
        return super().usage() | {"completion_tokens_details": {"reasoning_tokens": reasoned}}

    def _tool_call(self, piece: ToolCallDelta) -> Json:
        call: Json = {"index": piece.index} if self.body.stream else {}
        if piece.name is None:
            return call | {"function": {"arguments": piece.arguments}}
        return call | {
            "id": f"call_{secrets.token_hex(12)}",
            "type": "function",
            "function": {"name": piece.name, "arguments": piece.arguments},
        }


def _tool_choice(body: ChatBody) -> ToolChoice:
    choice = body.tool_choice
    return NamedToolChoice(choice.function.name) if isinstance(choice, NamedTool) else choice
