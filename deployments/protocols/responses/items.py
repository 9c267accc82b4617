"""A response's input items, and the chat messages that they make."""

from collections.abc import Iterable
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, Field
from pydantic_core import to_json

from lockstep.engine.chat.messages import CalledFunction, ChatMessage, ToolCall

CUSTOM_ARGUMENT = "input"  # a custom tool is shown to the model as a function of this one text

Content = str | list[Any]  # whose parts `ChatMessage` checks


class MessageItem(BaseModel):
    type: Literal["message"]
    role: Literal["system", "developer", "user", "assistant"]
    content: Content


class ReasoningText(BaseModel):
    text: str


class ReasoningItem(BaseModel):
    type: Literal["reasoning"]
    content: list[ReasoningText] | None = None
    summary: list[ReasoningText] | None = None


class CallItem(BaseModel):
    type: Literal["function_call", "custom_tool_call"]
    call_id: str
    name: str
    namespace: str | None = None
    arguments: str = ""
    input: str = ""

    def as_call(self) -> ToolCall:
        is_custom = self.type == "custom_tool_call"
        arguments = to_json({CUSTOM_ARGUMENT: self.input}).decode() if is_custom else self.arguments
        function = CalledFunction(name=full_name(self.namespace, self.name), arguments=arguments)
        return ToolCall(id=self.call_id, function=function)


class OutputItem(BaseModel):
    type: Literal["function_call_output", "custom_tool_call_output"]
    call_id: str
    output: Content


class ItemReference(BaseModel):
    type: Literal["item_reference"]
    id: str


def _with_type(item: Any) -> Any:
    if isinstance(item, dict) and not item.get("type"):
        return item | {"type": "message" if item.keys() != {"id"} else "item_reference"}
    return item


Item = Annotated[
    MessageItem | ReasoningItem | CallItem | OutputItem | ItemReference,
    Field(discriminator="type"),
    BeforeValidator(_with_type),
]


def full_name(namespace: str | None, name: str) -> str:
    return f"{namespace}.{name}" if namespace else name


def as_messages(items: Iterable[Item]) -> list[ChatMessage]:
    """The assistant's reasoning, text and calls make one message."""
    messages: list[ChatMessage] = []

    def assistant(is_call: bool = False) -> ChatMessage:
        """The message to add to. One that has said something takes only calls, and text after."""
        if messages and (last := messages[-1]).role == "assistant":
            is_finished = last.content and not last.tool_calls
            if is_call or not is_finished:
                return last
        messages.append(ChatMessage(role="assistant", content="", tool_calls=[]))
        return messages[-1]

    for item in items:
        if isinstance(item, ReasoningItem):
            if text := "".join(part.text for part in item.content or item.summary or ()):
                turn = assistant()
                turn.reasoning_content = _joined(turn.reasoning_content, text)
        elif isinstance(item, CallItem):
            assistant(is_call=True).tool_calls.append(item.as_call())
        elif isinstance(item, OutputItem):
            fields = {"role": "tool", "content": item.output, "tool_call_id": item.call_id}
            messages.append(ChatMessage.model_validate(fields))
        elif isinstance(item, MessageItem):
            message = ChatMessage.model_validate({"role": item.role, "content": item.content})
            if item.role == "assistant":
                turn = assistant()
                turn.content = _joined(turn.content, message.content)
            else:
                messages.append(message)
    return messages


def _joined(earlier: str | None, later: str) -> str:
    return "\n".join(filter(None, [earlier, later]))
