"""Holds calls to their tools' schemas, in the markup that the model was trained on."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from lockstep.engine.chat.reasoning import ReasoningFormat
from lockstep.engine.chat.request import Tool
from lockstep.engine.chat.tools.formats import ToolCallFormat
from lockstep.engine.text.json_schema.rewriting import schema_rule
from lockstep.engine.text.rules import Rule, regex_rule, require_within_limit, text_rule
from lockstep.engine.text.structured import ANY_OBJECT
from lockstep.engine.text.vocabularies.vocabulary import any_of

_ANY_TEXT = r"/(?s:.*)/"
_TEXT_BUT_NO_OBJECT = r"/\s*([^{\s](?s:.*))?/"
_COMBINING_KEYWORDS = ("$ref", "allOf", "anyOf", "oneOf")


def argument_rules(tools: Iterable[Tool], is_forced: bool) -> dict[str, Rule]:
    """By name: a tool's schema, if it is strict or the call is forced, and else any object."""
    rules, characters = {}, 0
    for tool in tools:
        rules[tool.name] = ANY_OBJECT
        if is_forced or tool.strict:
            rules[tool.name] = schema_rule(_closed_schema(tool), tool.strict, tool.name)
            require_within_limit(characters := characters + len(rules[tool.name].text))
    return rules


def _closed_schema(tool: Tool) -> dict[str, Any]:
    """A tool's schema, taking no argument that it does not list, unless it says so."""
    given = tool.parameters or {}
    parameters = {keyword: value for keyword, value in given.items() if value is not None}
    is_combined = any(keyword in parameters for keyword in _COMBINING_KEYWORDS)
    closed = {} if is_combined else {"additionalProperties": False}
    return {"type": "object"} | closed | parameters


@dataclass(frozen=True)
class CallGrammar:
    """Writes the grammar of a reply that holds calls, or may, in llguidance's notation."""

    call_format: ToolCallFormat
    controls: Mapping[str, int]  # the tokenizer's control tokens, which no text can match
    arguments: Mapping[str, str]  # the rule for each tool's, by its name
    is_parallel: bool

    def only_calls(self) -> str:
        return self._grammar(f"{self._markup(self.call_format.opening)} calls")

    def calls_or(self, rule: str) -> str:
        return self._grammar(
            f"{self._markup(self.call_format.opening)} calls | other\nother: {rule}"
        )

    def text_then_calls(self, reasoning: ReasoningFormat, is_reasoning_open: bool) -> str:
        """Text and then calls, either of which may be missing. Free reasoning may come first."""
        begun = regex_rule(f"{reasoning.start_pattern}(?s:.*)")
        opening = _ANY_TEXT if is_reasoning_open else begun
        rules = [f"reasoning[lazy]: {opening} {text_rule(reasoning.end)}"]
        rules += self._answer("answer", "")
        if is_reasoning_open:
            return self._grammar("\n".join(["reasoning answer", *rules]))
        rules += self._answer("direct", f" & ~{begun}")
        return self._grammar("\n".join(["reasoning answer | direct", *rules]))

    def _answer(self, name: str, restriction: str) -> list[str]:
        """The rule `name`, for text and then calls, and the rules that it needs."""
        marker, text = self.call_format.marker, f"{name.upper()}_TEXT"
        if self.call_format.is_bare:
            announced = f"{self._markup(marker)}? " if marker in self.controls else ""
            return [
                f"{name}: {text} | {announced}calls",
                f"{text}: {_TEXT_BUT_NO_OBJECT}{restriction}",
            ]
        calls = f"{self._markup(self.call_format.opening.removeprefix(marker))} calls"
        terminal = f"{text}: {_ANY_TEXT}{restriction}"
        if marker in self.controls:
            return [f"{name}: {text} ({self._markup(marker)} {calls})?", terminal]
        lead = f"{name}_lead[lazy]: {text} {text_rule(marker)}"  # it ends at the first marker
        return [f"{name}: {text} | {name}_lead {calls}", lead, terminal]

    def _grammar(self, start: str) -> str:
        more = f"({self._markup(self.call_format.separator)} call)*" if self.is_parallel else ""
        heads = (text_rule(self.call_format.head(name)) for name in self.arguments)
        calls = (f'{head} arguments_{number} "}}"' for number, head in enumerate(heads))
        arguments = enumerate(self.arguments.values())
        return "\n".join(
            [
                f"start: {start}",
                f"calls: call {more} {self._markup(self.call_format.closing)}",
                f"call: {' | '.join(calls)}",
                *(f"arguments_{number}: {rule}" for number, rule in arguments),
            ]
        )

    def _markup(self, text: str) -> str:
        """A rule for `text`, in which the spelling of a control token stands for that token."""
        present = [spelling for spelling in self.controls if spelling in text]
        return " ".join(
            f"<[{self.controls[piece]}]>" if piece in present else text_rule(piece)
            for piece in re.split(f"({any_of(present)})", text)
            if piece
        )
