"""Request bodies. A field that is not here is refused by name, never ignored."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, field_validator, model_validator

from lockstep.engine.request import Alternatives, SamplingSettings

MAX_CHOICES = 128
MAX_PROMPTS = 1024
MAX_MESSAGES = 10_000


class _Body(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    @model_validator(mode="before")
    @classmethod
    def _null_means_default(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            return fields
        return {name: value for name, value in fields.items() if value is not None}


class StreamOptions(_Body):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class TextFormat(_Body):
    type: Literal["text"]


class GenerationBody(_Body, SamplingSettings):
    model: str | None = None
    n: int = Field(1, ge=1, le=MAX_CHOICES)
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    return_token_ids: bool = False
    cache_salt: str = Field("", max_length=1024)

    # These ask for nothing: a label of the caller's own, and the format that every reply has.
    user: str | None = None
    response_format: TextFormat | None = None

    @field_validator("stop", mode="before")
    @classmethod
    def _one_or_many(cls, stop: Any) -> Any:
        return ([stop] if stop else []) if isinstance(stop, str) else stop

    def settings(self) -> dict[str, Any]:
        """Only those that the caller gave, so that the server's defaults can fill in the rest."""
        given = self.model_fields_set & SamplingSettings.model_fields.keys()
        return {name: getattr(self, name) for name in given}


class CompletionBody(GenerationBody):
    prompt: list[Any] = Field(min_length=1, max_length=MAX_PROMPTS)  # each a text or a list of ids
    echo: bool = False
    logprobs: Alternatives | None = None
    add_special_tokens: bool | None = None
    best_of: Literal[1] = 1
    suffix: Literal[""] = ""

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


class ChatMessage(_Body):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str
    name: str | None = None
    annotations: Annotated[list[Any], Field(max_length=0, exclude=True)] = []
    tool_calls: Annotated[list[Any], Field(max_length=0, exclude=True)] = []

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
    max_completion_tokens: int | None = Field(None, ge=0)
    logprobs: bool = False
    top_logprobs: Alternatives = 0
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    add_special_tokens: bool = False
    chat_template_kwargs: dict[str, Any] = {}
    tools: Annotated[list[Any], Field(max_length=0)] = []
    tool_choice: Literal["none"] = "none"
    store: Literal[False] = False
