"""A chat's messages and tools, as OpenAI spells them."""

from typing import Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from lockstep.deployments.http.notices import note_ignored
from lockstep.deployments.protocols.body import Body, Json
from lockstep.engine.chat import messages, request
from lockstep.engine.chat.reasoning import ReasoningEffort
from lockstep.engine.chat.request import MAX_MESSAGES, MAX_TOOLS, ChatRequest


class Function(Body, request.Tool):
    """A function that the model may call."""


class Tool(Body):
    type: Literal["function"] = "function"
    function: Function


class ChatMessage(messages.ChatMessage):
    role: Literal["system", "developer", "user", "assistant", "tool", "function"]

    @model_validator(mode="before")
    @classmethod
    def _name_unknown_fields(cls, sent: Any) -> Any:
        for name, value in sent.items() if isinstance(sent, dict) else ():
            if value and name not in cls.model_fields and name not in messages.OTHER_SPELLINGS:
                note_ignored(f"messages.{name}")
        return sent

    @model_validator(mode="after")
    def _only_a_tool_answers_a_call(self) -> Self:
        if self.tool_call_id and self.role not in ("tool", "function"):
            raise ValueError("only a tool's message has a tool_call_id")
        return self


class Conversation(Body):
    """The fields that decide a chat's prompt."""

    messages: list[ChatMessage] = Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)
    tools: list[Tool] = Field([], max_length=MAX_TOOLS, fail_fast=True)
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    add_special_tokens: bool | None = None
    chat_template_kwargs: Json = Field({})
    enable_thinking: bool | None = None
    reasoning_effort: ReasoningEffort | None = None

    @field_validator("messages", mode="before", json_schema_input_type=list[ChatMessage] | str)
    @classmethod
    def _a_text_is_the_user_s(cls, messages: Any) -> Any:
        return [{"role": "user", "content": messages}] if isinstance(messages, str) else messages

    def chat_request(self, **reply_options: Any) -> ChatRequest:
        """`reply_options` are the fields of `ChatRequest` that shape the reply."""
        thinking = self.model_dump(include={"enable_thinking"}, exclude_none=True)
        return ChatRequest(
            messages=self.messages,
            tools=[tool.function for tool in self.tools],
            add_generation_prompt=self.add_generation_prompt,
            continue_final_message=self.continue_final_message,
            add_special_tokens=bool(self.add_special_tokens),
            chat_template_kwargs=thinking | self.chat_template_kwargs,
            reasoning_effort=self.reasoning_effort,
            **reply_options,
        )
