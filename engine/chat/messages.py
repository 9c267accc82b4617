"""A chat message: from the forms in which clients send and replay it, to the one templates read."""

import secrets
from contextlib import suppress
from typing import Any, Literal

from pydantic import BaseModel, Field, field_serializer, field_validator, model_validator
from pydantic.json_schema import SkipJsonSchema
from pydantic_core import from_json

Message = dict[str, Any]  # as a template gets it. Its `content` is always text

MAX_CALLS = 512
IMAGE_MARK = secrets.token_hex(16)  # stands in a text for a picture. No caller can write it
OTHER_SPELLINGS = ("refusal", "reasoning", "function_call")  # of a message's fields

_ROLE_ALIASES = {"developer": "system", "function": "tool"}
_TEXT_KEY_BY_PART = {
    "text": "text",
    "input_text": "text",
    "output_text": "text",
    "refusal": "refusal",
}
_REASONING_PARTS = ("reasoning", "thinking", "redacted_thinking")
_STAND_INS_FOR_CONTENT = (
    "tool_calls",
    "function_call",
    "refusal",
    "reasoning_content",
    "reasoning",
)

# Any other unknown field is a label of the client's, such as an id, and asks for nothing.
_UNSUPPORTED = {
    "audio": "only text and images are supported",
    "images": "put each in the content, as a part of the type image_url",
    "partial": "use continue_final_message",
    "prefix": "use continue_final_message",
}


class TextPart(BaseModel):
    type: Literal["text"]
    text: str


class ImageUrl(BaseModel):
    url: str


class ImagePart(BaseModel):
    type: Literal["image_url"]
    image_url: ImageUrl


class CalledFunction(BaseModel):
    """What an earlier call asked for. It is shown to the model again, even if malformed."""

    name: str | None = None
    arguments: str | dict[str, Any] | None = None

    @field_serializer("name")
    def _as_text(self, name: str | None) -> str:
        return name or ""

    @field_serializer("arguments")
    def _as_templates_know_them(self, arguments: Any) -> Any:
        if isinstance(arguments, str):
            with suppress(ValueError):
                arguments = from_json(arguments.strip() or "{}")
        return {} if arguments is None else arguments


class ToolCall(BaseModel):
    """A call that the assistant made in an earlier turn."""

    id: str | None = None
    type: Literal["function"] | None = None
    function: CalledFunction

    def for_template(self) -> dict[str, Any]:
        return {"id": self.id or "", "type": "function", "function": self.function.model_dump()}


class ChatMessage(BaseModel):
    """One turn: its content, and an assistant's reasoning and tool calls."""

    role: str
    content: str
    name: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[ToolCall] = Field([], max_length=MAX_CALLS, fail_fast=True)
    tool_call_id: str | None = None
    image_urls: SkipJsonSchema[list[str]] = Field([], exclude=True)  # one for each `IMAGE_MARK`

    @model_validator(mode="before")
    @classmethod
    def _in_one_form(cls, sent: Any) -> Any:
        if not isinstance(sent, dict):
            return sent
        if unsupported := next(filter(sent.get, _UNSUPPORTED), None):
            raise ValueError(f"{unsupported}: {_UNSUPPORTED[unsupported]}")
        fields = {name: value for name, value in sent.items() if value is not None}
        if fields.get("content", "") == "" and _may_be_empty(sent):
            fields["content"] = fields.pop("refusal", "")
        if isinstance(reasoning := fields.pop("reasoning", None), str):
            fields.setdefault("reasoning_content", reasoning)
        if (function := fields.pop("function_call", None)) and not fields.get("tool_calls"):
            fields["tool_calls"] = [{"function": function}]
        if fields.get("tool_calls") and fields.get("role") != "assistant":
            raise ValueError("only the assistant makes tool_calls")
        parts = content if isinstance(content := fields.get("content"), list) else []
        fields["image_urls"] = list(map(_url_of, filter(_is_image, parts)))
        if fields["image_urls"] and fields.get("role") in ("system", "developer", "assistant"):
            raise ValueError("only a user's or a tool's message can hold an image")
        return fields

    @field_validator(
        "content", mode="before", json_schema_input_type=str | list[TextPart | ImagePart] | None
    )
    @classmethod
    def _join_parts(cls, content: Any) -> Any:
        if not isinstance(content, list):
            return content
        text = "\n".join(text for text in map(_text_of, content) if text is not None)
        return text.replace(f"\n{IMAGE_MARK}", IMAGE_MARK).replace(f"{IMAGE_MARK}\n", IMAGE_MARK)

    def for_template(self) -> Message:
        """The message as a dictionary, with no empty keys: templates ask only if a key is there."""
        message = self.model_dump(exclude_none=True, exclude={"tool_calls"})
        message["role"] = _ROLE_ALIASES.get(self.role, self.role)
        if self.tool_calls:
            message["tool_calls"] = [call.for_template() for call in self.tool_calls]
        return message


def _may_be_empty(sent: dict[str, Any]) -> bool:
    """Whether it is an assistant's or a tool's turn whose text cannot be under an unknown key."""
    if sent.get("role") not in ("assistant", "tool", "function"):
        return False
    if "content" in sent or any(map(sent.get, _STAND_INS_FOR_CONTENT)):
        return True
    return not any(
        value
        for name, value in sent.items()
        if name != "id" and name not in ChatMessage.model_fields
    )


def _is_image(part: Any) -> bool:
    return isinstance(part, dict) and part.get("type") in ("image_url", "input_image")


def _url_of(part: dict[str, Any]) -> str:
    match part.get("image_url"):
        case str(url) | {"url": str(url)}:
            return url
    raise ValueError('an image needs an image_url, such as {"url": "data:image/png;base64,..."}')


def _text_of(part: Any) -> str | None:
    """A part's text. None for reasoning, which other providers' replies hold among their parts."""
    if isinstance(part, str):
        return part
    if _is_image(part):
        return IMAGE_MARK
    if isinstance(part, dict) and isinstance(kind := part.get("type"), str):
        if kind in _REASONING_PARTS:
            return None
        if kind in _TEXT_KEY_BY_PART and isinstance(text := part.get(_TEXT_KEY_BY_PART[kind]), str):
            return text
    raise ValueError(
        'only images, and parts such as {"type": "text", "text": "..."}, are supported'
    )
