"""A schema's `pattern`, written for JavaScript or Python, in llguidance's dialect."""

import re

from lockstep.engine.text.rules import json_refusal

_PIECE = re.compile(r"\\[pPux]\{[^{}]*\}|\\.|\[(?:\\.|[^\\\]])*+\]?|\{\d*,?\d*\}|.", re.DOTALL)
_RESPELLED = {"[^]": r"[\s\S]", r"\Z": "$", "{": r"\{", "{}": r"\{\}"}

_DECIMAL_START = "^(?!^[-+.]*$)"  # how Pydantic 2.12 begins the pattern of a Decimal
_MAX_PLACES = 9  # of a multipleOf, in llguidance

# Negative lookaheads at the start of Pydantic's and Zod's patterns, each as a pattern to match.
_NEGATIONS = {
    _DECIMAL_START[1:]: "[^-+.]",
    r"(?!\.)": "^([^.]|$)",
    r"(?!.*\.\.)": r"^\.?([^.]+\.)*[^.]*$",
}
_ZOD_DURATION = (
    r"^P(?:(\d+W)|(?!.*W)(?=\d|T\d)(\d+Y)?(\d+M)?(\d+D)?"
    r"(T(?=\d)(\d+H)?(\d+M)?(\d+([.,]\d+)?S)?)?)$"
)
_EQUIVALENTS = {
    _ZOD_DURATION: [
        r"^P(\d+W|(\d+Y)?(\d+M)?(\d+D)?(T(\d+H)?(\d+M)?(\d+([.,]\d+)?S)?)?)$",
        "[^PT]$",
    ]
}


def translated(pattern: str) -> list[str]:
    """Patterns that a text matches all of exactly if it matches `pattern`.

    What cannot be translated, such as a backreference, stays, for llguidance to refuse.
    """
    if not json_refusal({"type": "string", "pattern": pattern}):
        return [pattern]
    return _EQUIVALENTS.get(pattern) or _split(list(map(_respelled, _PIECE.findall(pattern))))


def _respelled(piece: str) -> str:
    if piece.startswith("[") and piece not in _RESPELLED:  # Rust nests classes, JavaScript not
        return "[" + re.sub(r"(\\.)|\[", lambda found: found[1] or r"\[", piece[1:])
    return _RESPELLED.get(piece, piece).replace("{,", "{0,")


def _split(pieces: list[str]) -> list[str]:
    """`^(?=A)B` is `^A` and `^B`."""
    terms = _top_level_terms(pieces)
    if terms[:1] != ["^"] or "|" in terms:
        return ["".join(terms)]
    conditions = []
    for term in terms[1:]:
        if term.startswith("(?="):
            conditions.append(f"^({term[3:]}")
        elif term in _NEGATIONS:
            conditions.append(_NEGATIONS[term])
        else:
            break
    rest = terms[1 + len(conditions) :]
    is_repeated = rest and rest[0][0] in "?*+{"
    return ["".join(terms)] if is_repeated else [*conditions, "^" + "".join(rest)]


def _top_level_terms(pieces: list[str]) -> list[str]:
    """The pieces, with each outermost group joined into one."""
    terms: list[list[str]] = []
    depth = 0
    for piece in pieces:
        if depth <= 0:
            terms.append([])
        terms[-1].append(piece)
        depth += (piece == "(") - (piece == ")")
    return list(map("".join, terms))


def decimal_digits(pattern: str) -> list[dict[str, float]] | None:
    """If Pydantic wrote the pattern for a Decimal, the schemas of numbers with as many digits."""
    if not pattern.startswith(_DECIMAL_START):
        return None
    whole, places = (
        int(found[1]) if (found := re.search(before + r"\\d\{0,(\d{1,2})\}", pattern)) else None
        for before in (r"\(\?:", r"\\\.\??")
    )
    if places is not None:
        return [_number_of(whole, places)]
    return [] if whole is None else [_number_of(whole - each, each) for each in range(whole + 1)]


def _number_of(whole_digits: int | None, places: int) -> dict[str, float]:
    step = {"multipleOf": float(f"1e-{min(places, _MAX_PLACES)}")}
    if whole_digits is None:
        return step
    return step | {"exclusiveMinimum": -(10**whole_digits), "exclusiveMaximum": 10**whole_digits}
