"""Tool-call formats: the ways in which models write a call, as data for one parser and grammar."""

import json
from dataclasses import dataclass, replace
from typing import Any

from lockstep.engine.chat.tools.notation import KeyValues


@dataclass(frozen=True, kw_only=True)
class ToolCallFormat:
    """The markup of a reply's calls: `opening`, calls with `separator` between, and `closing`.

    A call is `head`, with NAME replaced, then its arguments, then `tail`.
    """

    marker: str  # announces a call. It may be a control token
    opening: str
    head: str
    key_values: KeyValues | None = None  # how arguments are written, unless as a JSON object
    tail: str = ""
    separator: str = ""
    closing: str = ""
    is_bare: bool = False  # a reply may begin with a call, unannounced
    glue: str = "(?!)"  # a pattern for other markup that models write between calls or after them
    other_head: str = ""  # another spelling of `opening` and `head` together
    has_short_ids: bool = False  # its templates insist on nine letters or digits
    has_one_call_a_turn: bool = False  # in its templates
    is_parallel: bool = True  # whether a reply may hold several

    @property
    def is_object(self) -> bool:
        """Whether a whole call is a JSON object, whose keys a model may write in any order."""
        return self.head.startswith("{")

    @property
    def markup(self) -> str:
        """All of its fixed text, in which to look for the spellings of control tokens."""
        parts = self.marker, self.opening, self.head, self.tail, self.separator, self.closing
        return "".join([*parts, *(self.key_values.markup if self.key_values else ())])

    def head_of(self, name: str) -> str:
        return self.head.replace("NAME", name)

    def write_arguments(self, arguments: Any) -> str:
        if self.key_values and isinstance(arguments, dict):
            return self.key_values.write(arguments)
        return json.dumps(arguments, ensure_ascii=False)

    def write(self, functions: list[dict[str, Any]]) -> str:
        """These calls, as the model would have written them."""
        calls = (
            self.head_of(each["name"]) + self.write_arguments(each["arguments"]) + self.tail
            for each in functions
        )
        return self.opening + self.separator.join(calls) + self.closing


HERMES = ToolCallFormat(
    marker="<tool_call>",
    opening="<tool_call>\n",
    head='{"name": "NAME", "arguments": ',
    tail="}",
    separator="\n</tool_call>\n<tool_call>\n",
    closing="\n</tool_call>",
    glue="</?tool_call>",
)
LLAMA_3 = ToolCallFormat(
    marker="<|python_tag|>",
    opening="",
    head='{"name": "NAME", "parameters": ',
    tail="}",
    separator="; ",
    is_bare=True,
    glue=r"<\|python_tag\|>|,",
    has_one_call_a_turn=True,
)
MISTRAL = ToolCallFormat(
    marker="[TOOL_CALLS]",
    opening="[TOOL_CALLS] [",
    head=HERMES.head,
    tail="}",
    separator=", ",
    closing="]",
    glue=r"\[TOOL_CALLS\]|\[",
    has_short_ids=True,
)
MISTRAL_V11 = ToolCallFormat(
    marker="[TOOL_CALLS]",
    opening="[TOOL_CALLS]",
    head="NAME[ARGS]",
    separator="[TOOL_CALLS]",
    has_short_ids=True,
)
QWEN3_CODER = replace(
    HERMES,
    head="<function=NAME>\n",
    key_values=KeyValues(value=("<parameter=KEY>\n", "\n</parameter>\n")),
    tail="</function>",
)
GLM_47 = ToolCallFormat(
    marker="<tool_call>",
    opening="<tool_call>",
    head="NAME",
    key_values=KeyValues(value=("<arg_key>KEY</arg_key><arg_value>", "</arg_value>")),
    tail="</tool_call>",
    separator="<tool_call>",
)
GLM_45 = replace(
    GLM_47,
    head="NAME\n",
    key_values=KeyValues(value=("<arg_key>KEY</arg_key>\n<arg_value>", "</arg_value>\n")),
    separator="\n<tool_call>",
)
DEEPSEEK_V3 = ToolCallFormat(
    marker="<｜tool▁calls▁begin｜>",
    opening="<｜tool▁calls▁begin｜>",
    head="<｜tool▁call▁begin｜>function<｜tool▁sep｜>NAME\n```json\n",
    tail="\n```<｜tool▁call▁end｜>",
    separator="\n",
    closing="<｜tool▁calls▁end｜>",
)
DEEPSEEK_V31 = replace(
    DEEPSEEK_V3,
    head="<｜tool▁call▁begin｜>NAME<｜tool▁sep｜>",
    tail="<｜tool▁call▁end｜>",
    separator="",
)
GEMMA_4 = ToolCallFormat(
    marker="<|tool_call>",
    opening="<|tool_call>",
    head="call:NAME{",
    key_values=KeyValues(value=("KEY:", ""), separator=",", quote='<|"|>'),
    tail="}<tool_call|>",
    separator="<|tool_call>",
)
HARMONY = ToolCallFormat(
    marker="<|channel|>commentary to=functions.",
    opening="<|channel|>commentary to=functions.",
    head="NAME <|constrain|>json<|message|>",
    other_head=" to=functions.NAME<|channel|>commentary json<|message|>",
    has_one_call_a_turn=True,
    is_parallel=False,
)
PYTHONIC = ToolCallFormat(
    marker="<|python_start|>",
    opening="[",
    head="NAME(",
    key_values=KeyValues(value=("KEY=", ""), separator=", "),
    tail=")",
    separator=", ",
    closing="]",
    is_bare=True,
    glue=r"<\|python_(?:start|end)\|>",
)


def _dsml(wrapper: str, space: str = "") -> ToolCallFormat:
    tag = f"｜DSML｜{space}"
    text, value = (
        (f'<{tag}parameter name="KEY" string="{is_string}">', f"</{tag}parameter>\n")
        for is_string in ("true", "false")
    )
    return ToolCallFormat(
        marker=f"<{tag}{wrapper}>",
        opening=f"<{tag}{wrapper}>\n",
        head=f'<{tag}invoke name="NAME">\n',
        key_values=KeyValues(value=value, text=text),
        tail=f"</{tag}invoke>",
        separator="\n",
        closing=f"\n</{tag}{wrapper}>",
    )


def _pythonic(opening: str, separator: str, closing: str) -> ToolCallFormat:
    marker = opening.removesuffix("[")
    return replace(
        PYTHONIC,
        marker=marker,
        opening=opening,
        separator=separator,
        closing=closing,
        is_bare=False,
    )


# By vLLM's names for its parsers. Of several, the one that the template writes is taken.
TOOL_CALL_PARSERS: dict[str, tuple[ToolCallFormat, ...]] = {
    "hermes": (HERMES,),
    "llama3_json": (LLAMA_3,),
    "mistral": (MISTRAL, replace(MISTRAL, opening="[TOOL_CALLS]["), MISTRAL_V11),
    "qwen3_coder": (QWEN3_CODER,),
    "glm45": (GLM_45, GLM_47),
    "glm47": (GLM_47,),
    "deepseek_v3": (DEEPSEEK_V3,),
    "deepseek_v31": (DEEPSEEK_V31,),
    "deepseek_v32": (_dsml("function_calls"),),
    "deepseek_v4": (_dsml("tool_calls"), _dsml("calls", " ")),
    "gemma4": (GEMMA_4,),
    "openai": (HARMONY,),
    "lfm2": (_pythonic("<|tool_call_start|>[", ", ", "]<|tool_call_end|>"),),
    "olmo3": (_pythonic("<function_calls>", "\n", "</function_calls>"),),
    "pythonic": (PYTHONIC,),
}
TOOL_CALL_FORMATS = tuple(dict.fromkeys(sum(TOOL_CALL_PARSERS.values(), ())))
