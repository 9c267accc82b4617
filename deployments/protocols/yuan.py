"""Yuan2.0's protocol: `PUT /yuan`."""

from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, model_validator
from starlette.requests import Request as HttpRequest
from starlette.responses import Response
from starlette.routing import Route

from lockstep.deployments.frontend.errors import Failure, naming_the_field
from lockstep.deployments.frontend.keys import ForbiddenError
from lockstep.deployments.frontend.replies import whole_replies
from lockstep.deployments.frontend.served_model import ServedModel
from lockstep.deployments.http.access import caller_of
from lockstep.deployments.http.bodies import json_response, read_body
from lockstep.deployments.http.json_writing import LazyList
from lockstep.deployments.pacing import paced
from lockstep.engine.errors import OverloadedError, RequestError
from lockstep.engine.request import BeamWidth, LengthPenalty, Request, TokenCount

_DEFAULT_TOKENS = 1024
_BAD_INPUT, _GENERATION_FAILED = 1, 2
_SPELLINGS = {
    "max_tokens": "tokens_to_generate",
    "seed": "random_seed",
    "stop_token_ids": "stop_token",
}


def _require_off(value: float) -> float:
    if value:
        raise ValueError("this is not supported: leave it out")
    return value


_ONLY_OFF = AfterValidator(_require_off)


class _Closed(BaseModel):
    """A body that refuses unknown keys."""

    model_config = ConfigDict(extra="forbid")

    @model_validator(mode="before")
    @classmethod
    def _leave_one_unknown_key(cls, fields: Any) -> Any:
        """Drops all unknown keys but the first, since only one error is reported."""
        if not isinstance(fields, dict):
            return fields
        known = cls.model_fields.keys()
        kept = {*known, next((name for name in fields if name not in known), None)}
        return {name: value for name, value in fields.items() if name in kept}


class Question(_Closed):
    id: str | int = "0"
    ques: str = Field(min_length=1)


class YuanBody(_Closed):
    ques_list: list[Question] = Field(min_length=1, max_length=128, fail_fast=True)
    tokens_to_generate: Annotated[TokenCount, Field(ge=1)] | None = None
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    do_sample: bool | None = None
    random_seed: int | None = None
    stop_token: int | None = None
    add_BOS: bool = False
    stop_on_eol: bool = False
    stop_on_double_eol: bool = False
    no_log: bool = False  # questions are never logged
    logprobs: Annotated[bool, _ONLY_OFF] = False
    prevent_newline_after_colon: Annotated[bool, _ONLY_OFF] = False
    top_p_decay: Annotated[float, _ONLY_OFF] = 0
    top_p_bound: Annotated[float, _ONLY_OFF] = 0
    beam_width: BeamWidth | None = None
    num_beams: BeamWidth = 1  # the Hugging Face server's spelling, where 1 means no search
    length_penalty: LengthPenalty | None = None

    def settings(self) -> dict[str, Any]:
        if self.beam_width and self.num_beams not in (1, self.beam_width):
            raise RequestError("num_beams and beam_width differ: send one of them", "num_beams")
        if self.do_sample and (self.beam_width or self.num_beams > 1):
            raise RequestError("do_sample is true, but beam search does not sample", "do_sample")
        temperature = self.temperature
        if self.do_sample is False or self.beam_width == 1:
            temperature = 0
        elif self.do_sample and temperature is None:
            temperature = 1  # even on a server that is greedy by default
        settings = {
            "beam_width": self.beam_width or self.num_beams,
            "length_penalty": self.length_penalty,
            "temperature": temperature,
            "top_k": self.top_k,
            "top_p": self.top_p or None,
            "seed": self.random_seed,
            "stop": ["\n"] * self.stop_on_eol + ["\n\n"] * self.stop_on_double_eol,
            "stop_token_ids": None if self.stop_token is None else [self.stop_token],
        }
        return {name: value for name, value in settings.items() if value is not None}


def yuan_routes() -> list[Route]:
    async def yuan(request: HttpRequest) -> Response:
        try:
            body = await read_body(request, YuanBody)
            output = await _answer(await caller_of(request).model(), body)
            envelope = {
                "flag": True,
                "errCode": "0",
                "errMessage": "success",
                "exceptionMsg": "",
                "resData": output,
            }
        except (OverloadedError, ForbiddenError):
            raise  # a status of its own, so that load balancers and clients back off
        except Exception as error:
            failure = Failure.of(error)
            caller_of(request).record_refusal(failure)
            code = _BAD_INPUT if failure.status < 500 else _GENERATION_FAILED
            envelope = {
                "flag": False,
                "errCode": code,
                "successMessage": "",
                "exceptionMsg": failure.message,
                "resData": {},
            }
        return await json_response(envelope, ensure_ascii=True)

    return [Route("/yuan", yuan, methods=["PUT"])]


async def _answer(model: ServedModel, body: YuanBody) -> dict[str, Any]:
    context, requests = model.limits.max_model_len, []
    beginning = model.tokenizer.named_tokens.get("bos_token", "") * body.add_BOS
    with naming_the_field(_SPELLINGS):
        params = model.params(body.settings())
        for number, question in enumerate(body.ques_list):
            field = f"ques_list[{number}].ques"
            prompt = await model.encode(beginning + question.ques, field, must_fit=True)
            max_tokens = body.tokens_to_generate or max(
                1, min(_DEFAULT_TOKENS, context - len(prompt))
            )
            requests.append(Request(prompt, params.model_copy(update={"max_tokens": max_tokens})))
            model.check(requests[-1], field)

    generation = model.generate(await model.number_repeats(requests))
    separator = model.tokenizer.control_tokens.get("<sep>")
    output = []
    wholes = await whole_replies(generation)
    async for question, whole in paced(zip(body.ques_list, wholes, strict=True)):
        # The answer follows the last separator. If there is none, the question stays in.
        placed = zip(whole.tokens.ids, whole.tokens.offsets, strict=True)
        offsets = [offset for token, offset in placed if token == separator]
        answer = (
            whole.text[offsets[-1] :]
            if offsets
            else question.ques.rpartition("<sep>")[2] + whole.text
        )
        output.append({"id": str(question.id), "ans": answer})
    return {"output": LazyList(output, batch=1), "seed": params.seed}
