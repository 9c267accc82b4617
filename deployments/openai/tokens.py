"""vLLM's `/tokenize` and `/detokenize`, and LMDeploy's `/v1/encode`."""

from typing import Any

from pydantic import Field

from lockstep.deployments.openai.schema import MAX_MESSAGES, MAX_PROMPTS, Body, ChatMessage
from lockstep.deployments.served_model import ServedModel
from lockstep.engine.errors import RequestError
from lockstep.engine.request import TokenId


class TokenizeBody(Body):
    model: str | None = None
    prompt: str | None = None
    messages: list[ChatMessage] | None = Field(None, min_length=1, max_length=MAX_MESSAGES)
    add_special_tokens: bool | None = None
    add_generation_prompt: bool = True
    chat_template_kwargs: dict[str, Any] = Field({})
    return_token_strs: bool = False

    async def answer(self, model: ServedModel) -> dict[str, Any]:
        context = model.limits.max_model_len
        if self.prompt is not None and self.messages is None:
            tokens = await model.prompter.from_text(
                self.prompt, self.add_special_tokens, context, "prompt"
            )
        elif self.messages is not None and self.prompt is None:
            tokens = await model.prompter.from_messages(
                [message.model_dump(exclude_none=True) for message in self.messages],
                context,
                add_generation_prompt=self.add_generation_prompt,
                add_special_tokens=bool(self.add_special_tokens),
                variables=self.chat_template_kwargs,
            )
        else:
            raise RequestError("give either prompt or messages", "prompt")
        spellings = (model.tokenizer.bytes_of(token).decode(errors="replace") for token in tokens)
        return {
            "count": len(tokens),
            "max_model_len": context,
            "tokens": tokens,
            "token_strs": list(spellings) if self.return_token_strs else None,
        }


class DetokenizeBody(Body):
    model: str | None = None
    tokens: list[TokenId] = Field(fail_fast=True)

    async def answer(self, model: ServedModel) -> dict[str, Any]:
        return {"prompt": await model.decode(self.tokens, "tokens", skip_special_tokens=False)}


class EncodeBody(Body):
    model: str | None = None
    input: str | list[str] = Field(union_mode="left_to_right")
    do_preprocess: bool = False
    add_bos: bool = True

    async def answer(self, model: ServedModel) -> dict[str, Any]:
        if isinstance(self.input, str):
            tokens = await self._encode(model, self.input)
            return {"input_ids": tokens, "length": len(tokens)}
        if len(self.input) > MAX_PROMPTS:
            raise RequestError(f"input may hold at most {MAX_PROMPTS} texts", "input")
        lists = [await self._encode(model, text) for text in self.input]
        return {"input_ids": lists, "length": list(map(len, lists))}

    async def _encode(self, model: ServedModel, text: str) -> list[int]:
        context = model.limits.max_model_len
        if self.do_preprocess:
            return await model.prompter.from_messages(
                [{"role": "user", "content": text}], context, variables={}
            )
        return await model.prompter.from_text(
            text, None if self.add_bos else False, context, "input"
        )
