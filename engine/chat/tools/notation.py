"""Arguments that are written key by key, and the JSON that they stand for."""

import ast
import json
import warnings
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import regex
from pydantic_core import from_json

Json = dict[str, Any]

_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}
_JSON_TYPES = {
    str: "string",
    bool: "boolean",
    int: "integer",
    float: "number",
    list: "array",
    dict: "object",
    type(None): "null",
}
_MOST_REFERENCES = 8  # that are followed, one after another


@dataclass(frozen=True, kw_only=True)
class KeyValues:
    """What stands before and after each value, with KEY replaced.

    Where something ends a value, a string is written raw, and only `text` or the tool's schema
    tells it from JSON. Elsewhere values are literals, of Python or with `quote` around strings.
    """

    value: tuple[str, str]
    text: tuple[str, str] | None = None  # for a string, if it differs
    separator: str = ""
    quote: str = ""  # of a notation that has no escapes, and leaves keys bare

    @property
    def markup(self) -> tuple[str, ...]:
        return *self.value, *(self.text or ()), self.quote

    @property
    def has_raw_strings(self) -> bool:
        return bool(self.value[1])

    @cached_property
    def token(self) -> "regex.Pattern[str]":
        """One piece of a literal: a string, a bare key, a word, or any other character."""
        quote = regex.escape(self.quote) or "(?!)"
        strings = rf"""{quote}(?P<raw>.*?){quote}|"(?:[^"\\]|\\.)*+"|'(?:[^'\\]|\\.)*+'"""
        key = r'(?<=[{,])(?P<key>[^][{},"<]+)(?=:)' if self.quote else "(?P<key>(?!))"
        return regex.compile(rf"""{strings}|{key}|[\w.+-]++|[^"']""", regex.DOTALL)

    def write(self, arguments: Json) -> str:
        pairs = []
        for key, value in arguments.items():
            is_raw = self.has_raw_strings and isinstance(value, str)
            before, after = (is_raw and self.text) or self.value
            pairs.append(before.replace("KEY", key) + (value if is_raw else self._literal(value)))
            pairs[-1] += after
        return self.separator.join(pairs)

    def read(self, written: str, types: frozenset[str]) -> Any:
        """The value of a literal. One that is malformed, or of none of the `types`, is its text."""
        with suppress(ValueError, SyntaxError):
            value = from_json("".join(self._as_json(written)))
            json.dumps(value, allow_nan=False)
            is_ambiguous = self.has_raw_strings and not self.text and "string" in types
            if not is_ambiguous or _type_names(value) & types - {"string"}:
                return value
        return written

    def _literal(self, value: Any) -> str:
        if self.quote and isinstance(value, str):
            return self.quote + value + self.quote
        if self.quote and isinstance(value, list):
            return f"[{','.join(map(self._literal, value))}]"
        if self.quote and isinstance(value, dict):
            return f"{{{self.write(value)}}}"
        return json.dumps(value, ensure_ascii=False)

    def _as_json(self, written: str) -> Iterator[str]:
        position = 0
        while position < len(written):
            if not (token := self.token.match(written, position)):
                raise ValueError("a string does not end")
            position = token.end()
            if token["raw"] is not None:
                yield json.dumps(token["raw"])
            elif token[0][0] == "'":
                with warnings.catch_warnings(action="ignore"):  # of escapes that mean nothing
                    yield json.dumps(ast.literal_eval(token[0].replace("\n", r"\n")))
            elif token["key"]:
                yield json.dumps(token["key"].strip())
            else:
                yield _PYTHON_WORDS.get(token[0], token[0])


def resolved(schema: Any, root: Json) -> Json:
    """A subschema, or what it refers to in the root, or wraps in an `allOf` of one."""
    for _ in range(_MOST_REFERENCES):
        match schema:
            case {"$ref": str(path)}:
                schema = root
                for step in path.split("/")[1:]:
                    schema = schema.get(step) if isinstance(schema, dict) else None
            case {"allOf": [only]} if not schema.keys() & {"type", "properties"}:
                schema = only
    return schema if isinstance(schema, dict) else {}


def members_of(schema: Any, root: Json) -> list[Json]:
    """The alternatives of a union and of the unions within it, or else the schema alone."""
    members, seen, pending = list[Json](), set[int](), [schema]
    for found in pending:  # which grows
        if id(each := resolved(found, root)) not in seen:
            seen.add(id(each))
            inner = each.get("anyOf") or each.get("oneOf")
            pending += inner if isinstance(inner, list) else ()
            members += [] if isinstance(inner, list) else [each]
    return members


def argument_types(key: str, root: Json) -> frozenset[str]:
    """The JSON types that a tool's schema allows for one argument."""
    objects = [resolved(root, root), *members_of(root, root)]
    listed = [properties_of(each)[key] for each in objects if key in properties_of(each)]
    return types_of({"anyOf": listed} if listed else objects[0].get("additionalProperties"), root)


def types_of(schema: Any, root: Json) -> frozenset[str]:
    """The JSON types that a subschema allows, as far as it says."""
    types: set[str] = set()
    for member in members_of(schema, root):
        stated, values = member.get("type"), constants_of(member)
        if values:
            types |= {_JSON_TYPES[type(value)] for value in values}
        elif isinstance(stated, str | list):
            types |= {stated} if isinstance(stated, str) else set(map(str, stated))
        else:
            types |= set(_JSON_TYPES.values())
    return frozenset(types)


def constants_of(schema: Json) -> list[Any]:
    values = [schema["const"]] if "const" in schema else schema.get("enum")
    return values if isinstance(values, list) else []


def properties_of(schema: Json) -> Json:
    return properties if isinstance(properties := schema.get("properties"), dict) else {}


def _type_names(value: Any) -> set[str]:
    return {"integer", "number"} if type(value) is int else {_JSON_TYPES[type(value)]}
