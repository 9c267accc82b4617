"""What a chat's `tool_choice` asks of the model, and its calls in OpenAI's shape."""

import secrets
from collections import defaultdict

from lockstep.deployments.frontend.served_model import ServedModel
from lockstep.deployments.protocols.openai.body import Json
from lockstep.deployments.protocols.openai.conversation import Function
from lockstep.deployments.protocols.openai.schema import ChatBody, NamedTool
from lockstep.engine.chat.tools.formats import THOUGHT_START
from lockstep.engine.chat.tools.grammar import CallGrammar
from lockstep.engine.chat.tools.parser import ToolCallDelta, ToolParser
from lockstep.engine.errors import RequestError
from lockstep.engine.text.detokenizer import decode
from lockstep.engine.text.json_schema.rewriting import schema_rule
from lockstep.engine.text.reply import Delta
from lockstep.engine.text.rules import Rule, require_within_limit
from lockstep.engine.text.structured import ANY_OBJECT

_COMBINING_KEYWORDS = ("$ref", "allOf", "anyOf", "oneOf")


class ToolUse:
    def __init__(self, model: ServedModel, body: ChatBody) -> None:
        self._body = body
        self._tokenizer = model.tokenizer
        self._controls = model.tokenizer.control_tokens
        self._dialect = model.input_processor.chat.tools.dialect
        self._functions = {tool.function.name: tool.function for tool in body.tools}
        self._is_forced = body.tool_choice != "auto"
        self._is_named = isinstance(body.tool_choice, NamedTool)
        if isinstance(body.tool_choice, NamedTool):
            if (name := body.tool_choice.function.name) not in self._functions:
                raise RequestError(
                    f"tool_choice names {name}, which is not in tools", "tool_choice"
                )
            self._functions = {name: self._functions[name]}
        elif not self._functions:
            raise RequestError("tool_choice requires a call, but there are no tools", "tool_choice")
        self._is_thinking = False
        self._readers: defaultdict[int, ToolParser] = defaultdict(
            lambda: ToolParser(self._dialect, self._functions, self._is_forced, self._is_thinking)
        )

    @classmethod
    def of(cls, model: ServedModel, body: ChatBody) -> "ToolUse | None":
        is_wanted = body.tools if body.tool_choice == "auto" else body.tool_choice != "none"
        return cls(model, body) if is_wanted else None

    def follow(self, prompt: list[int]) -> None:
        """Some templates end by opening a thought, which a reply that is free text goes on with."""
        ending = decode(self._tokenizer, prompt[-16:], frozenset())
        is_free = not (self._is_forced or self._body.is_structured)
        self._is_thinking = is_free and ending.rstrip().endswith(THOUGHT_START)

    @property
    def shown_control_ids(self) -> list[int]:
        markup = self._dialect.marker + self._dialect.closing
        return [token for spelling, token in self._controls.items() if spelling in markup]

    def grammar(self, text: Rule | None) -> tuple[str | None, list[str]]:
        """The reply's grammar, given the rule for its text, and the keywords that it leaves out."""
        body, rules = self._body, self._argument_rules()
        unenforced = [path for rule in rules.values() for path in rule.unenforced]
        arguments = {name: rule.text for name, rule in rules.items()}
        is_parallel = body.parallel_tool_calls and not self._is_named
        calls = CallGrammar(self._dialect, self._controls, arguments, is_parallel)
        if self._is_forced:
            return calls.only_calls(), unenforced
        if text is None:
            is_strict = any(function.strict for function in self._functions.values())
            return calls.text_then_calls(self._is_thinking) if is_strict else None, unenforced
        if self._dialect.is_bare:
            raise RequestError(
                f"{body.grammar_field} cannot go with a tool_choice of auto: "
                "this model's calls cannot be told from a structured reply",
                body.grammar_field,
            )
        return calls.calls_or(text.text), [*text.unenforced, *unenforced]

    def message(self, index: int, delta: Delta) -> Json:
        """What `delta` adds to a choice's message."""
        is_cut = delta.finish_reason == "length" or isinstance(delta.stop_reason, str)
        reading = self._readers[index].add(delta.text, delta.finish_reason is not None, is_cut)
        pieces = [
            piece for piece in reading.calls if self._body.parallel_tool_calls or piece.index == 0
        ]
        if not pieces:
            return {"content": reading.text}
        return {"content": reading.text or None, "tool_calls": list(map(self._call, pieces))}

    def finish_reason(self, index: int, delta: Delta) -> str | None:
        """As at OpenAI and in vLLM, a named call ends with `stop`. So does an unfinished one."""
        reader = self._readers[index]
        has_chosen = reader.call_count and not (self._is_named or reader.is_within_call)
        return "tool_calls" if has_chosen and delta.finish_reason == "stop" else delta.finish_reason

    def _call(self, piece: ToolCallDelta) -> Json:
        call: Json = {"index": piece.index} if self._body.stream else {}
        if piece.name is None:
            return call | {"function": {"arguments": piece.arguments}}
        function = {"name": piece.name, "arguments": piece.arguments}
        return call | {
            "id": f"call_{secrets.token_hex(12)}",
            "type": "function",
            "function": function,
        }

    def _argument_rules(self) -> dict[str, Rule]:
        rules = dict.fromkeys(self._functions, ANY_OBJECT)
        characters = 0
        for name, function in self._functions.items():
            if self._is_forced or function.strict:
                rules[name] = schema_rule(_schema(function), function.strict, name)
                require_within_limit(characters := characters + len(rules[name].text))
        return rules


def _schema(function: Function) -> Json:
    """A function takes no argument that it does not list, unless it says so."""
    given = function.parameters or {}
    parameters = {keyword: value for keyword, value in given.items() if value is not None}
    is_combined = any(keyword in parameters for keyword in _COMBINING_KEYWORDS)
    closed = {} if is_combined else {"additionalProperties": False}
    return {"type": "object"} | closed | parameters
