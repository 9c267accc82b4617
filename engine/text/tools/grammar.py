"""Holds calls to their tools' schemas, in the markup that the model was trained on."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from lockstep.engine.text.grammars import json_rule, text_rule
from lockstep.engine.text.tools.dialects import Dialect
from lockstep.engine.text.vocabularies.vocabulary import any_of

_ANY_TEXT = r"/(?s:.*)/"
_TEXT_BUT_NO_OBJECT = r"/\s*([^{\s](?s:.*))?/"


@dataclass(frozen=True)
class CallGrammar:
    dialect: Dialect
    controls: Mapping[str, int]  # the tokenizer's control tokens, which no text can match
    schemas: Mapping[str, dict[str, Any]]  # of the arguments, by tool
    is_parallel: bool

    def only_calls(self) -> str:
        return self._grammar(f"{self._markup(self.dialect.opening)} calls")

    def calls_or(self, rule: str) -> str:
        return self._grammar(f"{self._markup(self.dialect.opening)} calls | other\nother: {rule}")

    def text_then_calls(self) -> str:
        """Either may be missing."""
        marker = self.dialect.marker
        if self.dialect.is_bare:
            announced = f"{self._markup(marker)}? " if marker in self.controls else ""
            return self._grammar(f"{_TEXT_BUT_NO_OBJECT} | {announced}calls")
        calls = f"{self._markup(self.dialect.opening.removeprefix(marker))} calls"
        if marker in self.controls:
            return self._grammar(f"{_ANY_TEXT} ({self._markup(marker)} {calls})?")
        lead = f"lead[lazy]: {_ANY_TEXT} {text_rule(marker)}"  # it ends at the first marker
        return self._grammar(f"{_ANY_TEXT} | lead {calls}\n{lead}")

    def _grammar(self, start: str) -> str:
        more = f"({self._markup(self.dialect.separator)} call)*" if self.is_parallel else ""
        heads = (text_rule(self.dialect.head(name)) for name in self.schemas)
        calls = (f'{head} arguments_{number} "}}"' for number, head in enumerate(heads))
        arguments = enumerate(map(json_rule, self.schemas.values()))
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
