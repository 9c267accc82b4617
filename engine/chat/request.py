"""What a chat asks of a model, whichever protocol carried it."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field, WrapValidator, field_validator

from lockstep.engine.chat.messages import ChatMessage
from lockstep.engine.chat.reasoning import ReasoningEffort
from lockstep.engine.errors import RequestError
from lockstep.engine.multimodal.loading import LoadedImages
from lockstep.engine.text.structured import Structure

MAX_MESSAGES = 10_000
MAX_TOOLS = 512


def _quoting_the_name(name: Any, validate: Any) -> Any:
    try:
        return validate(name)
    except ValueError:
        rule = "a tool's name is 1 to 128 letters, digits and _ . : / -"
        raise ValueError(f"{rule}, unlike {name!r:.140}") from None


ToolName = Annotated[
    str, Field(pattern=r"^[\w.:/-]+$", max_length=128), WrapValidator(_quoting_the_name)
]


class Tool(BaseModel, frozen=True):
    """A function that the model may call."""

    name: ToolName
    description: str | None = None
    parameters: dict[str, Any] | None = None  # a JSON schema
    strict: bool = Field(False, exclude=True)  # refuse a schema that cannot be enforced whole

    @field_validator("parameters")
    @classmethod
    def _describes_an_object(cls, parameters: dict[str, Any] | None) -> dict[str, Any] | None:
        if parameters and parameters.get("type", "object") != "object":
            raise ValueError('its type must be "object"')
        return parameters

    def for_template(self) -> dict[str, Any]:
        return {"type": "function", "function": self.model_dump(exclude_none=True)}


@dataclass(frozen=True)
class NamedToolChoice:
    """Asks for exactly one call, of this tool."""

    name: str


ToolChoice = Literal["none", "auto", "required"] | NamedToolChoice


@dataclass(frozen=True, kw_only=True)
class ChatRequest:
    """A conversation, and the form that its reply must take. It holds no sampling settings."""

    messages: Sequence[ChatMessage]
    images: LoadedImages | None = None  # of its `image_urls`, once they have been read
    tools: Sequence[Tool] = ()
    tool_choice: ToolChoice = "auto"
    always_lists_tools: bool = False  # for a caller that finds the calls in the tokens itself
    parallel_tool_calls: bool = True
    structured_output: Structure | None = None  # errors call it `grammar`
    separate_reasoning: bool = False  # if not, reasoning stays in the content, with its tags
    reasoning_effort: ReasoningEffort | None = None
    thinking_token_budget: int | None = None

    add_generation_prompt: bool | None = None  # None adds it, unless a message is continued
    continue_final_message: bool = False
    add_special_tokens: bool = False
    chat_template_kwargs: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        names, choice = {tool.name for tool in self.tools}, self.tool_choice
        if len(names) < len(self.tools):
            raise RequestError("tools: two tools have the same name", "tools")
        if isinstance(choice, NamedToolChoice) and choice.name not in names:
            raise RequestError(
                f"tool_choice names {choice.name}, which is not in tools", "tool_choice"
            )
        if choice == "required" and not names:
            raise RequestError("tool_choice requires a call, but there are no tools", "tool_choice")
        if self.add_generation_prompt and self.continue_final_message:
            raise RequestError(
                "continue_final_message and add_generation_prompt cannot both be true",
                "continue_final_message",
            )

    @property
    def image_urls(self) -> list[str]:
        return [url for message in self.messages for url in message.image_urls]

    @property
    def listed_tools(self) -> Sequence[Tool]:
        """The tools that the prompt describes."""
        return self.tools if self.tool_choice != "none" or self.always_lists_tools else ()

    @cached_property
    def callable_tools(self) -> dict[str, Tool]:
        """The tools that the reply may call, by name."""
        if (choice := self.tool_choice) == "none":
            return {}
        tools = {tool.name: tool for tool in self.tools}
        return {choice.name: tools[choice.name]} if isinstance(choice, NamedToolChoice) else tools

    @property
    def forces_call(self) -> bool:
        return self.tool_choice not in ("none", "auto")

    @property
    def needs_parsing(self) -> bool:
        """Whether the reply may hold anything but content."""
        return bool(self.callable_tools) or self.separate_reasoning

    @property
    def needs_grammar(self) -> bool:
        """Whether the caller relies on one. Other calls follow their schemas where they can."""
        is_strict = any(tool.strict for tool in self.callable_tools.values())
        has_budget = self.thinking_token_budget is not None
        return bool(self.structured_output or self.forces_call or is_strict or has_budget)

    @property
    def allows_parallel_calls(self) -> bool:
        return self.parallel_tool_calls and not isinstance(self.tool_choice, NamedToolChoice)
