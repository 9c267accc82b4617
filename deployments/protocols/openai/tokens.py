"""vLLM's `/tokenize` and `/detokenize`, and LMDeploy's `/v1/encode`."""

from typing import Any

from pydantic import Field, field_validator

from lockstep.deployments.frontend.served_model import ServedModel
from lockstep.deployments.http.json_writing import LazyList
from lockstep.deployments.protocols.body import Body
from lockstep.deployments.protocols.openai.conversation import ChatMessage, Conversation
from lockstep.deployments.protocols.openai.schema import MAX_PROMPTS
from lockstep.engine.chat.request import MAX_MESSAGES, ChatRequest
from lockstep.engine.errors import RequestError
from lockstep.engine.request import TokenId


class TokenizeBody(Conversation):
    model: str | None = None
    prompt: str | None = None
    messages: list[ChatMessage] = Field([], max_length=MAX_MESSAGES, fail_fast=True)
    return_token_strs: bool = False

    async def answer(self, model: ServedModel) -> dict[str, Any]:
        if bool(self.messages) == (self.prompt is not None):
            raise RequestError("give either prompt or messages", "prompt")
        if self.prompt is None:
            tokens = await model.encode_chat(self.chat_request())
        elif self.tools:
            raise RequestError("tools go with messages, not with a prompt", "tools")
        else:
            tokens = await model.encode(self.prompt, "prompt", self.add_special_tokens)
        spellings = (model.tokenizer.bytes_of(token).decode(errors="replace") for token in tokens)
        return {
            "count": len(tokens),
            "max_model_len": model.limits.max_model_len,
            "tokens": LazyList(tokens),
            "token_strs": LazyList(spellings) if self.return_token_strs else None,
        }


class DetokenizeBody(Body):
    model: str | None = None
    tokens: list[TokenId] = Field(fail_fast=True)

    @field_validator("tokens", mode="wrap")
    @classmethod
    def _check_without_holding_the_gil(cls, tokens: Any, validate: Any) -> Any:
        """Checks the ids in Python: pydantic would check all four million in one call."""
        are_ids = isinstance(tokens, list) and all(
            type(token) is int and 0 <= token < 2**31 for token in tokens
        )
        return tokens if are_ids else validate(tokens)

    async def answer(self, model: ServedModel) -> dict[str, Any]:
        return {"prompt": await model.decode(self.tokens, "tokens", skip_special_tokens=False)}


class EncodeBody(Body):
    model: str | None = None
    input: str | list[str] = Field(union_mode="left_to_right")
    do_preprocess: bool = False
    add_bos: bool = True

    @field_validator("input", mode="before")
    @classmethod
    def _count_before_checking_each(cls, texts: Any) -> Any:
        if isinstance(texts, list) and len(texts) > MAX_PROMPTS:
            raise RequestError(f"input may hold at most {MAX_PROMPTS} texts", "input")
        return texts

    async def answer(self, model: ServedModel) -> dict[str, Any]:
        if isinstance(self.input, str):
            tokens = await self._encode(model, self.input)
            return {"input_ids": LazyList(tokens), "length": len(tokens)}
        lists = [await self._encode(model, text) for text in self.input]
        return {"input_ids": list(map(LazyList, lists)), "length": list(map(len, lists))}

    async def _encode(self, model: ServedModel, text: str) -> list[int]:
        if self.do_preprocess:
            question = ChatMessage(role="user", content=text)
            return await model.encode_chat(ChatRequest(messages=[question]))
        return await model.encode(text, "input", None if self.add_bos else False)
