"""The parts of a grammar, in llguidance's notation, and its reasons for refusing one."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from typing import Any, NamedTuple

from llguidance import LLMatcher, regex_to_lark

from lockstep.engine.errors import RequestError

MAX_GRAMMAR_CHARACTERS = 256 * 1024

# Whitespace is fixed: a model left free to write it may never write anything else.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


class Rule(NamedTuple):
    """What a reply must match, in a form that a larger grammar can include."""

    text: str
    unenforced: tuple[str, ...] = ()  # the paths of a schema's keywords that it leaves out


def json_rule(schema: dict[str, Any]) -> str:
    """The rule for a schema that llguidance takes as it stands."""
    whole = schema | {"x-guidance": _LAYOUT}
    return "%json " + json.dumps(whole, ensure_ascii=False, separators=(",", ":"))


def regex_rule(pattern: str) -> str:
    return f"/{regex_to_lark(pattern, '')}/"


def text_rule(text: str) -> str:
    spelled = json.dumps(text, ensure_ascii=False)
    return spelled.replace("\x7f", "\\u007f")  # JSON allows it bare, and Lark does not


def choice_rule(choices: list[str]) -> str:
    """The choices as one terminal: as alternatives of a rule, each would be a parser item."""
    return f"CHOICE\nCHOICE: {' | '.join(map(text_rule, choices))}"


def grammar_of(rule: str) -> str:
    return f"start: {rule}"


@contextmanager
def grammar_from(field: str) -> Iterator[None]:
    """Makes an error in a grammar name the `field` that the grammar was made from."""
    try:
        yield
    except RequestError as error:
        raise RequestError(str(error).replace("grammar", field, 1), field) from error


def require_within_limit(characters: int) -> None:
    if characters > MAX_GRAMMAR_CHARACTERS:
        raise RequestError(f"grammar: it is over {MAX_GRAMMAR_CHARACTERS} characters", "grammar")


def json_refusal(schema: dict[str, Any]) -> str:
    """Why llguidance does not take the schema, or nothing if it does."""
    if len(rule := json_rule(schema)) > MAX_GRAMMAR_CHARACTERS:
        return f"it is over {MAX_GRAMMAR_CHARACTERS} characters, without its annotations"
    return _refusal(grammar_of(rule)).removeprefix("failed to compile JSON schema: ")


def cause_of(message: str) -> str:
    """llguidance's error, without positions in a grammar that the caller never saw."""
    first = re.sub(r"^at \d+\(\d+\): ", "", message.strip().partition("\n")[0])
    detail = re.search(r"^error: (.*)", message, re.MULTILINE)  # a regex's fault comes later
    return f"{first[:400]} {detail[1][:100]}" if detail else first[:500]


@lru_cache(256)
def _refusal(grammar: str) -> str:
    return cause_of(LLMatcher.validate_grammar(grammar))
