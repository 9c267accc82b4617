"""POST /v1/verify: whether some tokens are the reply to a request, from one prefill of them."""

from collections.abc import Callable
from dataclasses import replace
from operator import attrgetter
from typing import Any

from pydantic import Field

from lockstep.deployments.frontend.catalog import Caller
from lockstep.deployments.frontend.errors import naming_the_field
from lockstep.deployments.frontend.generation import weight_label
from lockstep.deployments.frontend.served_model import ServedModel
from lockstep.deployments.pacing import offload
from lockstep.deployments.protocols.body import Body, Json
from lockstep.deployments.protocols.openai.chat import Chat
from lockstep.deployments.protocols.openai.completions import Completion
from lockstep.deployments.protocols.openai.schema import ChatBody, CompletionBody
from lockstep.engine.errors import RequestError
from lockstep.engine.request import FinishReason, Output, Request, Token, TokenId
from lockstep.engine.text.reply import Delta, Reply

_INLINE_TOKENS = 1000


class VerifyBody(Body):
    request: Any = Field(description="the body of a completion or of a chat, with its seed")
    token_ids: list[TokenId] = Field(max_length=2**21, fail_fast=True)
    index: int = Field(0, ge=0, description="of the choice")
    text: str | None = Field(None, description="its text or content, which the tokens must spell")
    finish_reason: str | None = Field(None, description="that the tokens must end with")
    choices: int | None = Field(None, description="how many the request must have")
    weight_version: str | None = Field(None, description="that the server must still have")

    async def answer(self, caller: Caller) -> Json:
        if not isinstance(self.request, dict):
            raise RequestError("request must be the body of a completion or of a chat", "request")
        body = await offload(self._parsed_request, True)
        model = await caller.model(body.model)
        request, text_of = await self._request_in(model, body)
        self._require_version(caller.router(body.model).replicas.serving.weight_version, request)
        model.limits.check_ids(self.token_ids, "token_ids")
        is_long = len(self.token_ids) > _INLINE_TOKENS
        reply = await offload(lambda: _as_reply(self.token_ids, request, model), is_long)
        matched = await _matching_tokens(list(reply.tokens.ids), request, model)
        if matched < len(self.token_ids) or not reply.finish_reason:
            return {"verified": False, "first_mismatch": matched}
        spells_text = self.text is None or self.text == await offload(
            lambda: text_of(reply), is_long
        )
        ends_alike = self.finish_reason in (None, reply.finish_reason)
        return {"verified": spells_text and ends_alike, "first_mismatch": None}

    def _require_version(self, of_weights: str, request: Request) -> None:
        version = weight_label([of_weights], request.adapter)
        if self.weight_version not in (None, version):
            raise RequestError(
                f"the reply was written with the weights {str(self.weight_version)[:100]}, "
                f"and this server has {version}",
                "weight_version",
            )

    def _parsed_request(self) -> ChatBody | CompletionBody:
        with naming_the_field():
            is_chat = self.request.get("messages") is not None
            return (ChatBody if is_chat else CompletionBody).model_validate(self.request)

    async def _request_in(
        self, model: ServedModel, body: ChatBody | CompletionBody
    ) -> tuple[Request, Callable[[Delta], str]]:
        """The choice's request, and what gives the text of a whole reply to it."""
        if body.picks_best or (body.searches and body.width > 1):
            problem = "one prefill cannot verify a choice among several replies"
            raise RequestError(f"{body.width_field}: {problem}", body.width_field)
        if self.text is not None and getattr(body, "echo", False):
            raise RequestError("text cannot be checked under echo: give token_ids alone", "text")
        text_of: Callable[[Delta], str] = attrgetter("text")
        if isinstance(body, ChatBody):
            requests, prompt = await Chat.requests_of(model, body)
            text_of = lambda reply: prompt.parser().add(reply).content  # noqa: E731
        else:
            requests, _ = await Completion.requests_of(model, body)
        if self.index >= len(requests) or self.choices not in (None, len(requests)):
            raise RequestError(f"the request has {len(requests)} choices", "index")
        request = requests[self.index]
        if request.params.temperature and (
            "seed" not in body.model_fields_set or str(self.request["seed"]) == "-1"
        ):
            raise RequestError("request needs the seed that its reply gave", "seed")
        return request, text_of


def _as_reply(tokens: list[int], request: Request, model: ServedModel) -> Delta:
    """`tokens`, as far as a reply could go. It has no finish reason if it would go further."""
    room = model.limits.final_length(request) - len(request.prompt)
    stops = model.limits.stop_tokens(request.params)
    stop = next((count for count, token in enumerate(tokens[:room], 1) if token in stops), None)
    reason: FinishReason | None = "stop" if stop else "length" if len(tokens) >= room else None
    output = Output(request.id, list(map(Token, tokens[: stop or room])), finish_reason=reason)
    return Reply(model.tokenizer, request).add(output)


async def _matching_tokens(claimed: list[int], request: Request, model: ServedModel) -> int:
    """How many, from the first, are those that would have been drawn."""
    if not claimed:
        return 0
    params = request.params.model_copy(update={"logprobs": None, "prompt_logprobs": None})
    generation = model.generate([replace(request, params=params, claimed=claimed)])
    async for _ in generation.stream():
        pass
    drawn = generation.replies[0].prompt_tokens.ids[1:]
    return len(drawn) - (drawn[-1] != claimed[len(drawn) - 1])
