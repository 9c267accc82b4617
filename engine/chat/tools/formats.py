"""Tool-call formats: the ways in which models write a call."""

import json
from dataclasses import dataclass, replace
from typing import Any


@dataclass(frozen=True, kw_only=True)
class ToolCallFormat:
    """The markup around and between a reply's calls, each of which is a JSON object."""

    marker: str  # announces a call. It may be a control token
    opening: str
    separator: str
    closing: str
    glue: str  # a pattern for any one piece of the markup between calls or after them
    arguments_key: str = "arguments"
    has_short_ids: bool = False  # its templates insist on nine letters or digits
    has_one_call_a_turn: bool = False

    @property
    def is_bare(self) -> bool:
        """Whether a reply may begin with a call's object, unannounced."""
        return not self.opening

    def head(self, name: str) -> str:
        """A call's object, up to its arguments."""
        return f'{{"name": {json.dumps(name, ensure_ascii=False)}, "{self.arguments_key}": '

    def write(self, functions: list[dict[str, Any]]) -> str:
        """These calls, as the model would have written them."""
        objects = (
            self.head(each["name"]) + json.dumps(each["arguments"], ensure_ascii=False) + "}"
            for each in functions
        )
        return self.opening + self.separator.join(objects) + self.closing


HERMES = ToolCallFormat(
    marker="<tool_call>",
    opening="<tool_call>\n",
    separator="\n</tool_call>\n<tool_call>\n",
    closing="\n</tool_call>",
    glue="</?tool_call>",
)
MISTRAL = ToolCallFormat(
    marker="[TOOL_CALLS]",
    opening="[TOOL_CALLS] [",
    separator=", ",
    closing="]",
    glue=r"\[TOOL_CALLS\]|[],[]",
    has_short_ids=True,
)
LLAMA_3 = ToolCallFormat(
    marker="<|python_tag|>",
    opening="",
    separator="; ",
    closing="",
    glue=r"<\|python_tag\|>|[;,]",
    arguments_key="parameters",
    has_one_call_a_turn=True,
)
TOOL_CALL_FORMATS = (HERMES, MISTRAL, replace(MISTRAL, opening="[TOOL_CALLS]["), LLAMA_3)
