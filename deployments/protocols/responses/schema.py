"""The body of `/v1/responses`, and the chat that it asks for."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any, Literal, NamedTuple, Self

from pydantic import BaseModel, Field, field_validator, model_validator

from lockstep.deployments.frontend.errors import naming_the_field
from lockstep.deployments.http.notices import note_ignored
from lockstep.deployments.protocols.body import Body, Json, ReplyBody
from lockstep.deployments.protocols.responses.items import (
    CUSTOM_ARGUMENT,
    Item,
    as_messages,
    full_name,
)
from lockstep.engine.chat.messages import ChatMessage
from lockstep.engine.chat.reasoning import ReasoningEffort
from lockstep.engine.chat.request import (
    MAX_MESSAGES,
    MAX_TOOLS,
    ChatRequest,
    NamedToolChoice,
    Tool,
    ToolChoice,
)
from lockstep.engine.errors import RequestError
from lockstep.engine.request import TokenCount
from lockstep.engine.text.structured import NamedSchema, ResponseFormat

_ONE_TEXT = {
    "type": "object",
    "properties": {CUSTOM_ARGUMENT: {"type": "string"}},
    "required": [CUSTOM_ARGUMENT],
}


class ResponsesTool(BaseModel, extra="allow"):
    """A function, a custom tool that takes one text, a namespace of those, or a hosted tool."""

    type: str
    name: str = ""
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None
    format: Json | None = None
    tools: list["ResponsesTool"] = Field([], max_length=MAX_TOOLS, fail_fast=True)

    @model_validator(mode="after")
    def _has_a_name(self) -> Self:
        if self.type in ("function", "custom") and not self.name:
            raise ValueError("give its name beside its type: on this route, a tool is flat")
        return self

    def as_function(self, name: str) -> Tool:
        if self.type == "function":
            fields = self.model_dump(include={"description", "parameters"})
            return Tool(name=name, strict=bool(self.strict), **fields)
        lines = [self.description]
        if self.has_grammar and self.format:
            syntax, definition = self.format.get("syntax"), self.format.get("definition")
            lines.append(f"The {CUSTOM_ARGUMENT} must match this {syntax} grammar:\n{definition}")
        return Tool(name=name, description="\n".join(filter(None, lines)), parameters=_ONE_TEXT)

    @property
    def has_grammar(self) -> bool:
        return self.type == "custom" and (self.format or {}).get("type") == "grammar"


class OfferedTool(NamedTuple):
    namespace: str | None
    tool: ResponsesTool


class ChosenTool(BaseModel):
    type: Literal["function", "custom"]
    name: str
    namespace: str | None = None


class Reasoning(Body):
    effort: ReasoningEffort | None = None
    summary: str | None = None  # there is none: the reasoning itself is returned


class TextFormat(BaseModel):
    type: Literal["text", "json_object", "json_schema"] = "text"
    name: str | None = None
    definition: Json | None = Field(None, alias="schema")
    strict: bool | None = None

    def structure(self) -> ResponseFormat | None:
        if self.type != "json_schema":
            return ResponseFormat(type=self.type) if self.type == "json_object" else None
        if self.definition is None:
            raise RequestError("text.format.schema: field required", "text.format.schema")
        schema = NamedSchema(schema=self.definition, strict=self.strict)
        return ResponseFormat(type=self.type, json_schema=schema)


class TextOptions(Body):
    format: TextFormat = TextFormat()


class ResponsesBody(ReplyBody):
    input: list[Item] = Field([], max_length=MAX_MESSAGES, fail_fast=True)
    instructions: str | None = None
    previous_response_id: str | None = None
    store: bool = True
    max_output_tokens: TokenCount | None = None
    tools: list[ResponsesTool] = Field([], max_length=MAX_TOOLS, fail_fast=True)
    tool_choice: Literal["none", "auto", "required"] | ChosenTool = "auto"
    parallel_tool_calls: bool = True
    reasoning: Reasoning = Reasoning()
    thinking_token_budget: TokenCount | None = None
    text: TextOptions = TextOptions()
    include: list[str] = Field([], max_length=64, fail_fast=True)
    truncation: Literal["disabled", "auto"] = "disabled"  # a long input is refused either way
    metadata: Json = Field({})
    chat_template_kwargs: Json = Field({})

    @field_validator("input", mode="before", json_schema_input_type=str | list[Item])
    @classmethod
    def _a_text_is_the_user_s(cls, items: Any) -> Any:
        return [{"role": "user", "content": items}] if isinstance(items, str) else items

    @field_validator("include")
    @classmethod
    def _asks_for_no_scores(cls, include: list[str]) -> list[str]:
        if "message.output_text.logprobs" in include:
            raise ValueError("log-probabilities come from /v1/chat/completions")
        return include

    @field_validator("tool_choice", mode="wrap")
    @classmethod
    def _say_what_would_do(cls, choice: Any, validate: Any) -> Any:
        try:
            return validate(choice)
        except ValueError:
            named = '{"type": "function", "name": "..."}'
            raise ValueError(f"expected none, auto, required or {named}") from None

    @cached_property
    def offered(self) -> dict[str, OfferedTool]:
        """The tools that the caller runs, by the names that the model sees."""
        tools = list(_flattened(None, self.tools))
        by_name = {full_name(each.namespace, each.tool.name): each for each in tools}
        if len(by_name) < len(tools) or len(tools) > MAX_TOOLS:
            raise RequestError(f"tools: give at most {MAX_TOOLS}, with different names", "tools")
        return by_name

    def chat_request(self, items: Sequence[Item]) -> ChatRequest:
        """`items` are the whole conversation, with its references resolved."""
        with naming_the_field({"": "input", "content": "input"}):
            messages = as_messages(items)
        if not messages or len(items) > MAX_MESSAGES:
            raise RequestError(f"input must hold from 1 to {MAX_MESSAGES} items", "input")
        if self.instructions:
            messages.insert(0, ChatMessage(role="system", content=self.instructions))
        return ChatRequest(
            messages=messages,
            tools=[each.tool.as_function(name) for name, each in self.offered.items()],
            tool_choice=self._choice(),
            parallel_tool_calls=self.parallel_tool_calls,
            structured_output=self.text.format.structure(),
            separate_reasoning=True,
            reasoning_effort=self.reasoning.effort,
            thinking_token_budget=self.thinking_token_budget,
            chat_template_kwargs=self.chat_template_kwargs,
        )

    def _choice(self) -> ToolChoice:
        choice = self.tool_choice
        return (
            NamedToolChoice(full_name(choice.namespace, choice.name))
            if isinstance(choice, ChosenTool)
            else choice
        )


def _flattened(namespace: str | None, tools: list[ResponsesTool]) -> Iterator[OfferedTool]:
    for tool in tools:
        if tool.type == "namespace":
            yield from _flattened(full_name(namespace, tool.name), tool.tools)
        elif tool.type in ("function", "custom"):
            yield OfferedTool(namespace, tool)
        else:
            note_ignored(f"tools.{tool.type}")
