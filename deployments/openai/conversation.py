"""A chat's messages and tools, and the prompt that they make."""

from contextlib import suppress
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, Field, field_serializer, field_validator, model_validator
from pydantic_core import from_json

from lockstep.deployments.openai.body import Body, Json
from lockstep.deployments.served_model import ServedModel
from lockstep.engine.errors import RequestError

MAX_MESSAGES = 10_000
MAX_TOOLS = 512

ToolName = Annotated[str, Field(pattern=r"^[\w.:/-]+$", max_length=128)]


class Function(Body):
    name: ToolName
    description: str | None = None
    parameters: Json | None = None
    strict: bool = Field(False, exclude=True)

    @field_validator("parameters")
    @classmethod
    def _describes_an_object(cls, parameters: Json) -> Json:
        if parameters.get("type", "object") != "object":
            raise ValueError('its type must be "object"')
        return parameters


class Tool(Body):
    type: Literal["function"] = "function"
    function: Function


class CalledFunction(BaseModel):
    name: ToolName
    arguments: str | Json = ""

    @field_serializer("arguments")
    def _as_templates_know_them(self, arguments: str | Json) -> Any:
        """A model may have written what is not JSON, and then it is shown that text again."""
        if isinstance(arguments, str):
            with suppress(ValueError):
                return from_json(arguments or "{}")
        return arguments


class ToolCall(BaseModel):
    """Clients return these with notes of their own, such as `index`, which are left out."""

    id: str = ""
    type: Literal["function"] = "function"
    function: CalledFunction


class TextPart(BaseModel):
    type: Literal["text"]
    text: str


class ChatMessage(Body):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str
    name: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[ToolCall] = Field([], max_length=MAX_TOOLS, fail_fast=True)
    tool_call_id: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _calls_need_no_content(cls, fields: Any) -> Any:
        has_calls = isinstance(fields, dict) and fields.get("tool_calls")
        return fields | {"content": fields.get("content") or ""} if has_calls else fields

    @field_validator("content", mode="before", json_schema_input_type=str | list[TextPart])
    @classmethod
    def _join_parts(cls, content: Any) -> Any:
        if not isinstance(content, list):
            return content
        try:
            return "\n".join(TextPart.model_validate(part).text for part in content)
        except ValueError:
            raise ValueError(
                'only parts such as {"type": "text", "text": "..."} are supported'
            ) from None

    @field_validator("role")
    @classmethod
    def _as_templates_know_it(cls, role: str) -> str:
        return "system" if role == "developer" else role

    @model_validator(mode="after")
    def _fits_its_role(self) -> Self:
        if self.tool_calls and self.role != "assistant":
            raise ValueError("only the assistant makes tool_calls")
        if self.tool_call_id is not None and self.role != "tool":
            raise ValueError("only a tool's message has a tool_call_id")
        return self

    def for_template(self) -> Json:
        """Templates ask whether a message has the key `tool_calls`, not whether it is empty."""
        return self.model_dump(
            exclude_none=True, exclude=None if self.tool_calls else {"tool_calls"}
        )


class Conversation(Body):
    messages: list[ChatMessage] = Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)
    tools: list[Tool] = Field([], max_length=MAX_TOOLS, fail_fast=True)
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    add_special_tokens: bool | None = None
    chat_template_kwargs: Json = Field({})
    enable_thinking: bool | None = None

    @field_validator("messages", mode="before", json_schema_input_type=list[ChatMessage] | str)
    @classmethod
    def _a_text_is_the_user_s(cls, messages: Any) -> Any:
        return [{"role": "user", "content": messages}] if isinstance(messages, str) else messages

    @field_validator("tools")
    @classmethod
    def _named_apart(cls, tools: list[Tool]) -> list[Tool]:
        if len({tool.function.name for tool in tools}) < len(tools):
            raise ValueError("two tools have the same name")
        return tools

    async def encode(self, model: ServedModel, with_tools: bool = True) -> list[int]:
        if self.add_generation_prompt and self.continue_final_message:
            raise RequestError(
                "continue_final_message and add_generation_prompt cannot both be true",
                "continue_final_message",
            )
        thinking = self.model_dump(include={"enable_thinking"}, exclude_none=True)
        return await model.prompter.from_messages(
            [message.for_template() for message in self.messages],
            model.limits.max_model_len,
            add_generation_prompt=self.add_generation_prompt is not False
            and not self.continue_final_message,
            continue_final_message=self.continue_final_message,
            add_special_tokens=bool(self.add_special_tokens),
            variables=thinking | self.chat_template_kwargs,
            tools=[tool.model_dump(exclude_none=True) for tool in self.tools if with_tools],
        )
