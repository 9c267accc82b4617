"""A chat's messages and tools, and the prompt that they make."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from lockstep.deployments.frontend.served_model import ServedModel
from lockstep.deployments.pacing import offload
from lockstep.deployments.protocols.openai.body import Body, Json
from lockstep.engine.chat import messages
from lockstep.engine.errors import RequestError

MAX_MESSAGES = 10_000
MAX_TOOLS = 512
_INLINE_MESSAGES = 100  # more, or calls whose arguments must be parsed, go to a thread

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
    cache_control: Any = Field(None, exclude=True)  # a label for providers that cache on request


class ChatMessage(messages.ChatMessage):
    role: Literal["system", "developer", "user", "assistant", "tool", "function"]

    @model_validator(mode="after")
    def _only_a_tool_answers_a_call(self) -> Self:
        if self.tool_call_id and self.role not in ("tool", "function"):
            raise ValueError("only a tool's message has a tool_call_id")
        return self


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

    async def encode(
        self, model: ServedModel, with_tools: bool = True, must_fit: bool = False
    ) -> list[int]:
        if self.add_generation_prompt and self.continue_final_message:
            raise RequestError(
                "continue_final_message and add_generation_prompt cannot both be true",
                "continue_final_message",
            )
        thinking = self.model_dump(include={"enable_thinking"}, exclude_none=True)
        turns = (message.for_template() for message in self.messages)
        tools = (tool.model_dump(exclude_none=True) for tool in self.tools if with_tools)
        is_long = len(self.messages) > _INLINE_MESSAGES or any(
            each.tool_calls for each in self.messages
        )
        return await model.input_processor.from_messages(
            await offload(lambda: list(turns), is_long),
            model.limits.max_model_len,
            must_fit,
            add_generation_prompt=self.add_generation_prompt is not False
            and not self.continue_final_message,
            continue_final_message=self.continue_final_message,
            add_special_tokens=bool(self.add_special_tokens),
            variables=thinking | self.chat_template_kwargs,
            tools=await offload(lambda: list(tools), bool(self.tools)),
        )
