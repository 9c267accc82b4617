"""The bodies of `/v1/messages`, and the chat that each asks for."""

import re
from collections.abc import Iterable, Iterator
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, Field

from lockstep.deployments.http.notices import note_ignored
from lockstep.deployments.protocols.body import Body, Json, ReplyBody
from lockstep.engine.chat.messages import MAX_CALLS, CalledFunction, ChatMessage, ToolCall
from lockstep.engine.chat.reasoning import ReasoningEffort
from lockstep.engine.chat.request import (
    MAX_MESSAGES,
    MAX_TOOLS,
    ChatRequest,
    NamedToolChoice,
    Tool,
    ToolChoice,
    ToolName,
)
from lockstep.engine.errors import RequestError
from lockstep.engine.request import StopString, TokenCount
from lockstep.engine.text.structured import NamedSchema, ResponseFormat

# It varies by call, so no prefix would be cached.
_BILLING_HEADER = re.compile(r"\Ax-anthropic-billing-header.*\n?")
_MAX_BLOCKS = 4 * MAX_CALLS


def _as_blocks(content: Any) -> Any:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


class TextBlock(BaseModel):
    type: Literal["text"]
    text: str


Texts = Annotated[
    list[TextBlock],
    Field(max_length=_MAX_BLOCKS, fail_fast=True),
    BeforeValidator(_as_blocks, json_schema_input_type=str | list[TextBlock]),
]


class Base64Source(BaseModel):
    type: Literal["base64"]
    data: str  # whose own bytes tell its format, whatever `media_type` says

    @property
    def url(self) -> str:
        return f"data:;base64,{self.data}"


class UrlSource(BaseModel):
    type: Literal["url"]
    url: str


class ImageBlock(BaseModel):
    type: Literal["image"]
    source: Base64Source | UrlSource = Field(discriminator="type")


def _as_text_if_a_reference(block: Any) -> Any:
    is_reference = isinstance(block, dict) and block.get("type") == "tool_reference"
    return {"type": "text", "text": block.get("tool_name")} if is_reference else block


ResultBlock = Annotated[
    TextBlock | ImageBlock, Field(discriminator="type"), BeforeValidator(_as_text_if_a_reference)
]


def _parts(blocks: Iterable[BaseModel]) -> list[Json]:
    """The texts and the pictures among them, as a `ChatMessage` takes those."""
    return [
        {"type": "image_url", "image_url": it.source.url}
        if isinstance(it, ImageBlock)
        else it.model_dump()
        for it in blocks
        if isinstance(it, TextBlock | ImageBlock)
    ]


class ThinkingBlock(BaseModel):
    type: Literal["thinking", "redacted_thinking"]
    thinking: str = ""


class ToolUseBlock(BaseModel):
    type: Literal["tool_use"]
    id: str
    name: str
    input: Json


class ToolResultBlock(BaseModel):
    type: Literal["tool_result"]
    tool_use_id: str
    content: (
        Annotated[
            list[ResultBlock],
            Field(max_length=_MAX_BLOCKS, fail_fast=True),
            BeforeValidator(_as_blocks, json_schema_input_type=str | list[ResultBlock]),
        ]
        | None
    ) = None
    is_error: bool | None = None

    def as_message(self) -> ChatMessage:
        parts, call_id = _parts(self.content or []), self.tool_use_id
        message = ChatMessage(role="tool", content=parts, tool_call_id=call_id)
        message.content = "Error: " * bool(self.is_error) + message.content
        return message


ContentBlock = Annotated[
    TextBlock | ImageBlock | ThinkingBlock | ToolUseBlock | ToolResultBlock,
    Field(discriminator="type"),
]


class InputMessage(BaseModel):
    role: Literal["user", "assistant", "system"]
    content: Annotated[
        list[ContentBlock],
        Field(max_length=_MAX_BLOCKS, fail_fast=True),
        BeforeValidator(_as_blocks, json_schema_input_type=str | list[ContentBlock]),
    ]

    def as_messages(self) -> Iterator[ChatMessage]:
        """Each result as a message of its own, and then the rest."""
        results = [it for it in self.content if isinstance(it, ToolResultBlock)]
        yield from (result.as_message() for result in results)
        if results and len(results) == len(self.content):
            return
        thoughts = (it.thinking for it in self.content if isinstance(it, ThinkingBlock))
        yield ChatMessage(
            role=self.role,
            content=_parts(self.content),
            reasoning_content="".join(thoughts) or None,
            tool_calls=[
                ToolCall(id=it.id, function=CalledFunction(name=it.name, arguments=it.input))
                for it in self.content
                if isinstance(it, ToolUseBlock)
            ],
        )


class MessagesTool(Body):
    type: str = "custom"
    name: ToolName
    description: str | None = None
    input_schema: Json | None = None
    strict: bool = False


class MessagesToolChoice(Body):
    type: Literal["auto", "any", "tool", "none"]
    name: str = ""
    disable_parallel_tool_use: bool = False

    @property
    def choice(self) -> ToolChoice:
        if self.type == "tool":
            return NamedToolChoice(self.name)
        return "required" if self.type == "any" else self.type


class Thinking(Body):
    type: Literal["enabled", "adaptive", "disabled"]
    budget_tokens: TokenCount | None = None
    display: str = "summarized"


class OutputFormat(BaseModel):
    type: Literal["json_schema"]
    definition: Json = Field(alias="schema")


class OutputConfig(Body):
    effort: ReasoningEffort | None = None
    format: OutputFormat | None = None


class CountBody(ReplyBody):
    """A conversation. It is enough for counting tokens."""

    messages: list[InputMessage] = Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)
    system: Texts = Field([])
    tools: list[MessagesTool] = Field([], max_length=MAX_TOOLS, fail_fast=True)
    tool_choice: MessagesToolChoice = MessagesToolChoice(type="auto")
    thinking: Thinking | None = None
    output_config: OutputConfig = OutputConfig()
    output_format: OutputFormat | None = None  # the earlier place of `output_config.format`
    chat_template_kwargs: Json = Field({})

    def chat_request(self) -> ChatRequest:
        system = "\n".join(filter(None, (_BILLING_HEADER.sub("", it.text) for it in self.system)))
        messages = [ChatMessage(role="system", content=system)] if system else []
        messages += (each for message in self.messages for each in message.as_messages())
        if len(messages) > MAX_MESSAGES:
            raise RequestError(f"messages: with results, there are over {MAX_MESSAGES}", "messages")
        last = messages[-1]
        return ChatRequest(
            messages=messages,
            tools=list(self._tools()),
            tool_choice=self.tool_choice.choice,
            parallel_tool_calls=not self.tool_choice.disable_parallel_tool_use,
            structured_output=self._structure(),
            separate_reasoning=True,
            reasoning_effort=self._effort(),
            thinking_token_budget=self.thinking.budget_tokens if self.thinking else None,
            continue_final_message=last.role == "assistant" and not last.tool_calls,
            chat_template_kwargs=self.chat_template_kwargs,
        )

    def _tools(self) -> Iterator[Tool]:
        for tool in self.tools:
            if tool.type != "custom":  # one that Anthropic defines or runs
                note_ignored(f"tools.{tool.type}")
                continue
            same = tool.model_dump(include={"name", "description", "strict"})
            yield Tool(parameters=tool.input_schema, **same)

    def _structure(self) -> ResponseFormat | None:
        if not (given := self.output_config.format or self.output_format):
            return None
        return ResponseFormat(type="json_schema", json_schema=NamedSchema(schema=given.definition))

    def _effort(self) -> ReasoningEffort | None:
        if self.thinking and self.thinking.type == "disabled":
            return "none"
        return self.output_config.effort or ("medium" if self.thinking else None)


class MessagesBody(CountBody):
    max_tokens: TokenCount
    stop_sequences: list[StopString] = Field([], max_length=256, fail_fast=True)
