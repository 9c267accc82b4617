"""Holds calls to their tools' schemas, in the markup that the model was trained on."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

from lockstep.engine.chat.tools.formats import THOUGHT_END, THOUGHT_START, ToolCallFormat
from lockstep.engine.text.rules import text_rule
from lockstep.engine.text.vocabularies.vocabulary import any_of

_ANY_TEXT = r"/(?s:.*)/"
_TEXT_BUT_NO_OBJECT = r"/\s*([^{\s](?s:.*))?/"
_THINKING = rf"/\s{{0,8}}{THOUGHT_START}(?s:.*)/"


@dataclass(frozen=True)
class CallGrammar:
    dialect: ToolCallFormat
    controls: Mapping[str, int]  # the tokenizer's control tokens, which no text can match
    arguments: Mapping[str, str]  # the rule for each tool's, by its name
    is_parallel: bool

    def only_calls(self) -> str:
        return self._grammar(f"{self._markup(self.dialect.opening)} calls")

    def calls_or(self, rule: str) -> str:
        return self._grammar(f"{self._markup(self.dialect.opening)} calls | other\nother: {rule}")

    def text_then_calls(self, is_thinking: bool = False) -> str:
        """Either may be missing. A thought, which the prompt may have opened, comes before both."""
        opening = _ANY_TEXT if is_thinking else _THINKING
        rules = [f"thought[lazy]: {opening} {text_rule(THOUGHT_END)}", *self._answer("answer", "")]
        if is_thinking:
            return self._grammar("\n".join(["thought answer", *rules]))
        rules += self._answer("direct", f" & ~{_THINKING}")
        return self._grammar("\n".join(["thought answer | direct", *rules]))

    def _answer(self, name: str, restriction: str) -> list[str]:
        """The rule `name`, for text and then calls, and the rules that it needs."""
        marker, text = self.dialect.marker, f"{name.upper()}_TEXT"
        if self.dialect.is_bare:
            announced = f"{self._markup(marker)}? " if marker in self.controls else ""
            return [
                f"{name}: {text} | {announced}calls",
                f"{text}: {_TEXT_BUT_NO_OBJECT}{restriction}",
            ]
        calls = f"{self._markup(self.dialect.opening.removeprefix(marker))} calls"
        terminal = f"{text}: {_ANY_TEXT}{restriction}"
        if marker in self.controls:
            return [f"{name}: {text} ({self._markup(marker)} {calls})?", terminal]
        lead = f"{name}_lead[lazy]: {text} {text_rule(marker)}"  # it ends at the first marker
        return [f"{name}: {text} | {name}_lead {calls}", lead, terminal]

    def _grammar(self, start: str) -> str:
        more = f"({self._markup(self.dialect.separator)} call)*" if self.is_parallel else ""
        heads = (text_rule(self.dialect.head(name)) for name in self.arguments)
        calls = (f'{head} arguments_{number} "}}"' for number, head in enumerate(heads))
        arguments = enumerate(self.arguments.values())
        return "\n".join(
            [
                f"start: {start}",
                f"calls: call {more} {self._markup(self.dialect.closing)}",
                f"call: {' | '.join(calls)}",
                *(f"arguments_{number}: {rule}" for number, rule in arguments),
            ]
        )

    def _markup(self, text: str) -> str:
        present = [spelling for spelling in self.controls if spelling in text]
        return " ".join(
            f"<[{self.controls[piece]}]>" if piece in present else text_rule(piece)
            for piece in re.split(f"({any_of(present)})", text)
            if piece
        )
