"""Grammar rules for a chat's markup, in which a control token's spelling stands for that token."""

import re
from collections.abc import Mapping

from lockstep.engine.text.rules import text_rule
from lockstep.engine.text.vocabularies.vocabulary import any_of

ANY_TEXT = r"/(?s:.*)/"


class GrammarWriter:
    """Collects the rules of one grammar, in llguidance's notation. Methods return expressions."""

    def __init__(self, controls: Mapping[str, int]) -> None:
        """`controls` are the control tokens that the markup holds, which no text can match."""
        self.characters = 0  # of the rules so far
        self._controls = controls
        self._spelling = re.compile(
            f"({any_of(controls)})"
        )  # splits into text and controls, in turn
        self._names: dict[tuple[str, str], str] = {}

    def grammar(self, start: str) -> str:
        rules = (f"{name}{options}: {body}" for (body, options), name in self._names.items())
        return "\n".join([f"start: {start}", *rules])

    def rule(self, body: str, options: str = "") -> str:
        self.characters += len(body) * ((body, options) not in self._names)
        return self._names.setdefault((body, options), f"rule_{len(self._names)}")

    def terminal(self, body: str) -> str:
        return self._names.setdefault((body, " "), f"TERMINAL_{len(self._names)}")

    def has_control(self, markup: str) -> bool:
        return len(self._spelling.split(markup)) > 1

    def markup(self, text: str) -> str:
        return " ".join(
            f"<[{self._controls[piece]}]>" if index % 2 else text_rule(piece)
            for index, piece in enumerate(self._spelling.split(text))
            if piece
        )

    def until(self, end: str, text: str = ANY_TEXT, options: str = "") -> str:
        """`text`, up to and including the first `end`. `options` are more of llguidance's."""
        if not self.has_control(end):
            lexeme = f"{self.terminal(text)} {text_rule(end)}"
            return self.rule(lexeme, f"[lazy, {options}]" if options else "[lazy]")
        lead = self._spelling.split(end)[0]  # the lexer is greedy, so this must be part of the text
        lexeme = self.terminal(f"({text}) {text_rule(lead)}" if lead else text)
        limited = self.rule(lexeme, f"[{options}]") if options else lexeme
        return f"{limited} {self.markup(end.removeprefix(lead))}"
