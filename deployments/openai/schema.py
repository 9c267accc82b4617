"""Request bodies. A field that is not here is refused by name, never ignored."""

from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field, field_validator, model_validator

from lockstep.engine.errors import RequestError
from lockstep.engine.request import Alternatives, SamplingSettings, TokenCount
from lockstep.engine.text.structured import ResponseFormat, StructuredOutputs

MAX_CHOICES = 128
MAX_PROMPTS = 1024
MAX_MESSAGES = 10_000


# For a feature that is not here: the values that ask for none of it, and what to say to any other.
_NO_TOOLS = "tool calling is not supported"
_UNSUPPORTED: dict[str, tuple[list[Any], str]] = {
    "tools": ([[]], _NO_TOOLS),
    "tool_calls": ([[]], _NO_TOOLS),
    "tool_choice": (["none", "auto"], _NO_TOOLS),
    "parallel_tool_calls": ([False, True], _NO_TOOLS),
    "annotations": ([[]], "annotations are not supported"),
    "best_of": ([1], "it is not supported; use n and logprobs"),
    "suffix": ([""], "filling in the middle is not supported"),
    "store": ([False], "nothing is stored"),
    "service_tier": (["auto", "default"], "there is only one tier"),
    "prompt_logprobs": ([], "use echo and logprobs on /v1/completions"),
}
_LABELS = ("user", "metadata", "safety_identifier", "prompt_cache_key")  # the caller's own


class Body(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    @model_validator(mode="before")
    @classmethod
    def _sift(cls, fields: Any) -> Any:
        """Drop what asks for nothing. Stop at the first unknown field: there may be millions."""
        if not isinstance(fields, dict):
            return fields
        kept = {}
        for name, value in fields.items():
            if value is None or name in _LABELS:
                continue
            if name in _UNSUPPORTED:
                neutral_values, advice = _UNSUPPORTED[name]
                if value not in neutral_values:
                    raise RequestError(f"{name}: {advice}", name)
                continue
            if name not in cls.model_fields:
                raise RequestError(f"{name[:80]}: Lockstep has no such field", name[:80])
            kept[name] = value
        return kept


class StreamOptions(Body):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class GenerationBody(Body, SamplingSettings):
    model: str | None = None
    n: int = Field(1, ge=1, le=MAX_CHOICES)
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    return_token_ids: bool = False
    cache_salt: str = Field("", max_length=1024)
    response_format: ResponseFormat = ResponseFormat(type="text")
    structured_outputs: StructuredOutputs | None = None

    @property
    def grammar_field(self) -> str:
        return "structured_outputs" if self.structured_outputs else "response_format"

    @field_validator("stop", mode="before")
    @classmethod
    def _one_or_many(cls, stop: Any) -> Any:
        return ([stop] if stop else []) if isinstance(stop, str) else stop

    def settings(self) -> dict[str, Any]:
        """Only those that the caller gave, so that the server's defaults can fill in the rest."""
        given = self.model_fields_set & SamplingSettings.model_fields.keys()
        if self.structured_outputs and self.response_format.type != "text":
            raise RequestError(
                "structured_outputs cannot go with a response_format", "structured_outputs"
            )
        grammar = (self.structured_outputs or self.response_format).grammar
        return {name: getattr(self, name) for name in given} | {"grammar": grammar}


class CompletionBody(GenerationBody):
    prompt: list[Any] = Field(min_length=1, max_length=MAX_PROMPTS)  # each a text or a list of ids
    echo: bool = False
    logprobs: Alternatives | None = None
    add_special_tokens: bool | None = None

    @field_validator("prompt", mode="before")
    @classmethod
    def _as_list_of_prompts(cls, prompt: Any) -> Any:
        def is_prompt(value: Any) -> bool:
            is_ids = isinstance(value, list) and all(type(item) is int for item in value)
            return is_ids or isinstance(value, str)

        if is_prompt(prompt):
            return [prompt]
        if isinstance(prompt, list) and all(map(is_prompt, prompt)):
            return prompt
        raise ValueError("expected a string, a list of token ids, or a list of either")


class ChatMessage(Body):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str
    name: str | None = None

    @field_validator("content", mode="before")
    @classmethod
    def _join_parts(cls, content: Any) -> Any:
        if not isinstance(content, list):
            return content
        for part in content:
            if not (
                isinstance(part, dict)
                and part.get("type") == "text"
                and isinstance(part.get("text"), str)
            ):
                raise ValueError('only parts such as {"type": "text", "text": "..."} are supported')
        return "\n".join(part["text"] for part in content)

    @field_validator("role")
    @classmethod
    def _as_templates_know_it(cls, role: str) -> str:
        return "system" if role == "developer" else role


class ChatBody(GenerationBody):
    messages: list[ChatMessage] = Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)
    max_completion_tokens: TokenCount | None = None
    logprobs: bool = False
    top_logprobs: Alternatives = 0
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    add_special_tokens: bool = False
    chat_template_kwargs: dict[str, Any] = {}
