"""The grammar of one tool's arguments: a JSON object, or the format's keys and values."""

import json
from functools import lru_cache
from typing import Any

from lockstep.engine.chat.markup import GrammarWriter
from lockstep.engine.chat.request import Tool
from lockstep.engine.chat.tools.notation import (
    Json,
    KeyValues,
    constants_of,
    members_of,
    properties_of,
    resolved,
    types_of,
)
from lockstep.engine.errors import RequestError
from lockstep.engine.text.json_schema.rewriting import schema_rule
from lockstep.engine.text.rules import Rule, text_rule

_COMBINING_KEYWORDS = ("$ref", "allOf", "anyOf", "oneOf")
_ANY_KEY = r"/[\w.-]{1,256}/"
_SINGLE_QUOTED = r"""/'([^'\\\n\r\x00]|\\[\\'"nrt])*'/"""
_MOST_REMEMBERED_CHARACTERS = 16 * 1024  # of one schema
_MOST_LEVELS = 6  # of a notation that is not JSON. Deeper values are JSON, which is read too

# What llguidance enforces only within JSON.
_OF_OBJECTS = ("allOf", "patternProperties", "propertyNames", "minProperties", "maxProperties")
_OF_STRINGS = ("allOf", "pattern", "format", "minLength", "maxLength")
_OF_ARRAYS = ("minItems", "maxItems", "prefixItems", "uniqueItems", "contains")


def arguments_rule(tool: Tool, notation: KeyValues | None, writer: GrammarWriter) -> Rule:
    """An expression for the arguments, and the keywords of the schema that it leaves out."""
    schema = _closed_schema(tool)
    whole = _json_rule(schema, tool.strict, tool.name)  # it also refuses what is malformed
    if not notation:
        return whole._replace(text=writer.rule(whole.text))
    pairs = _Pairs(tool, schema, notation, writer)
    text = pairs.of_object(resolved(schema, schema), "#", level=0)
    return Rule(text, (*whole.unenforced, *pairs.unenforced))


def _json_rule(schema: Json, is_strict: bool = False, name: str = "") -> Rule:
    """An agent sends the same tools on every turn, so their rules are remembered."""
    if len(text := json.dumps(schema)) > _MOST_REMEMBERED_CHARACTERS:
        return schema_rule(schema, is_strict, name)
    return _remembered_rule(text, is_strict, name)


@lru_cache(2048)
def _remembered_rule(schema: str, is_strict: bool, name: str) -> Rule:
    return schema_rule(json.loads(schema), is_strict, name)


def _closed_schema(tool: Tool) -> Json:
    """A tool's schema, taking no argument that it does not list, unless it says so."""
    given = tool.parameters or {}
    parameters = {keyword: value for keyword, value in given.items() if value is not None}
    is_combined = any(keyword in parameters for keyword in _COMBINING_KEYWORDS)
    closed = {} if is_combined else {"additionalProperties": False}
    return {"type": "object"} | closed | parameters


class _Pairs:
    """Writes the rules for one tool's keys and values."""

    def __init__(self, tool: Tool, root: Json, notation: KeyValues, writer: GrammarWriter) -> None:
        self.unenforced: list[str] = []
        self._literals: dict[tuple[str, int], str] = {}  # or recursive schemas would multiply
        self._tool, self._root, self._notation, self._writer = tool, root, notation, writer

    def of_object(self, schema: Json, path: str, level: int) -> str:
        """Its properties in order, of which those that are not required may be left out."""
        self._leave_out(schema, (*_OF_OBJECTS, "anyOf", "oneOf"), path)
        rule, separator = self._writer.rule, self._writer.markup(self._notation.separator)
        properties, others = properties_of(schema), schema.get("additionalProperties", True)
        if not properties and others is not False:
            self._leave_out(schema, ("required",), path)
            pair = self._pair(None, others, f"{path}/additionalProperties", level)
            return f"({pair} ({separator} {pair})*)?"
        keys = sorted(properties, key=str.lower) if self._notation.quote else list(properties)
        first = rest = ""  # from a key on: if no pair has come before it, and if one has
        for key in reversed(keys):
            pair = self._pair(key, properties[key], f"{path}/properties/{key}", level)
            is_optional = key not in schema.get("required", ())
            first = rule(f"{pair} {rest}" + f" | {first}" * is_optional)
            rest = rule(f"({separator} {pair}){'?' * is_optional} {rest}")
        return first

    def _pair(self, key: str | None, schema: Any, path: str, level: int) -> str:
        notation, writer = self._notation, self._writer

        def before(markup: str) -> str:
            if key is not None:
                return writer.markup(markup.replace("KEY", key))
            return f" {_ANY_KEY} ".join(map(writer.markup, markup.split("KEY")))

        if not notation.has_raw_strings:
            return writer.rule(f"{before(notation.value[0])} {self._literal(schema, path, level)}")
        (opening, end), types = notation.text or notation.value, types_of(schema, self._root)
        ways = []
        if "string" in types:
            ways.append(f"{before(opening)} {self._raw_string(schema, path, end)}")
        if types != {"string"}:
            literal = self._json(schema, but_strings="string" in types)
            ways.append(f"{before(notation.value[0])} {literal} {writer.markup(end)}")
        # Free text already holds every literal, and the lexer could not tell the two apart.
        is_covered = len(ways) > 1 and not (notation.text or self._strings(schema))
        return writer.rule(" | ".join(ways[:1] if is_covered else ways))

    def _literal(self, schema: Any, path: str, level: int) -> str:
        if (key := (json.dumps(schema), level)) not in self._literals:
            self._literals[key] = self._new_literal(schema, path, level)
        return self._literals[key]

    def _new_literal(self, schema: Any, path: str, level: int) -> str:
        writer, quote = self._writer, self._notation.quote
        if not quote:
            is_free = "string" in types_of(schema, self._root) and not self._strings(schema)
            members = members_of(schema, self._root)
            is_free &= not any(each.keys() & set(_OF_STRINGS) for each in members)
            return writer.rule(self._json(schema) + f" | {_SINGLE_QUOTED}" * is_free)
        ways = []
        for member in members_of(schema, self._root):
            for kind in sorted(types_of(member, self._root)):
                is_nested = level < _MOST_LEVELS and "type" in member and not constants_of(member)
                if kind == "string":
                    ways.append(f"{writer.markup(quote)} {self._raw_string(member, path, quote)}")
                elif kind == "array" and is_nested:
                    self._leave_out(member, _OF_ARRAYS, path)
                    item = self._literal(member.get("items"), f"{path}/items", level + 1)
                    ways.append(f'"[" ({item} ("," {item})*)? "]"')
                elif kind == "object" and is_nested:
                    ways.append(f'"{{" {self.of_object(member, path, level + 1)} "}}"')
                else:
                    ways.append(self._json(member | {"type": kind}))
        return writer.rule(" | ".join(ways))

    def _raw_string(self, schema: Any, path: str, end: str) -> str:
        """A string with no escapes, and the `end` after it."""
        if strings := self._strings(schema):
            return f"({' | '.join(self._writer.markup(each + end) for each in strings)})"
        for member in members_of(schema, self._root):
            self._leave_out(member, _OF_STRINGS, path)
        tag = end.strip()  # which ends the string with or without the newlines around it
        return f"{self._writer.until(tag)} {self._writer.markup(end.partition(tag)[2])}"

    def _strings(self, schema: Any) -> list[str]:
        """The strings that it allows, if it lists them all."""
        members = members_of(schema, self._root)
        listed = [constants_of(it) for it in members if "string" in types_of(it, self._root)]
        return [it for each in listed for it in each if isinstance(it, str)] if all(listed) else []

    def _json(self, schema: Any, but_strings: bool = False) -> str:
        """A value as JSON, or with Python's word for it, which some templates write."""
        types = types_of(schema, self._root) - ({"string"} if but_strings else set())
        own = schema if isinstance(schema, dict) else {}
        alone = {"allOf": [own], "type": sorted(types)} if but_strings else own
        if '"$ref"' in json.dumps(alone):  # its references lead into a copy of the root
            whole = json.dumps({"allOf": [alone], "$defs": {"root": self._root}})
            alone = json.loads(whole.replace('"$ref": "#', '"$ref": "#/$defs/root'))
        ways = [self._writer.rule(_json_rule(alone).text)]
        if not any(map(constants_of, members_of(schema, self._root))):
            words = ["True", "False"] * ("boolean" in types) + ["None"] * ("null" in types)
            ways += map(text_rule, words)
        return f"({' | '.join(ways)})"

    def _leave_out(self, schema: Json, keywords: tuple[str, ...], path: str) -> None:
        for keyword in filter(schema.__contains__, keywords):
            self.unenforced.append(place := f"{self._tool.name}{path}/{keyword}")
            if self._tool.strict:
                raise RequestError(
                    f"grammar: at {place}: this model's calls are not JSON, "
                    "so this cannot be enforced",
                    "grammar",
                )
