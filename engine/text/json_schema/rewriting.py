"""Rewrites a schema in the keywords that llguidance enforces.

Whatever fits the result fits the original, but for the keywords that are reported as unenforced.
The reverse need not hold: a reply has to be one valid instance, not any.
"""

import json
import re
from dataclasses import dataclass, replace
from itertools import combinations, islice, permutations
from typing import Any

from lockstep.engine.errors import RequestError
from lockstep.engine.text.json_schema.formats import ANY_TEXT, STANDARD, format_pattern
from lockstep.engine.text.json_schema.patterns import decimal_digits, translated
from lockstep.engine.text.json_schema.subschema import Json, Subschema
from lockstep.engine.text.json_schema.width import MAX_WIDTH, Widths
from lockstep.engine.text.rules import Rule, json_refusal, json_rule

_MAX_SETS = 256  # a set of few values is written out in each form that it can take
_MAX_SET_CHARACTERS = 16 * 1024
_LARGEST = {"number": 9 * 10**18, "length": 2**31 - 1}  # llguidance's integers end there
_CHECK_STEPS = 100  # what asking llguidance costs, beside reading a keyword

_BOUNDS = ("minimum", "exclusiveMinimum", "maximum", "exclusiveMaximum")
_LENGTHS = ("minLength", "maxLength")
_COUNTS = ("minProperties", "maxProperties")
_AS_THEY_ARE = ("type", "const", "enum", "required", "minItems", "maxItems", *_LENGTHS, *_COUNTS)
_WITHOUT_SUBSCHEMAS = (*_AS_THEY_ARE, *_BOUNDS, "multipleOf", "pattern")
_IN_PLACE = ("$ref", "allOf", "anyOf", "oneOf")
_BEYOND_GRAMMARS = (
    *("not", "if", "contains", "contentSchema", "$dynamicRef", "$recursiveRef"),
    *("dependencies", "dependentRequired", "dependentSchemas"),
    *("unevaluatedItems", "unevaluatedProperties"),
)


def schema_rule(schema: Json, is_strict: bool, name: str = "") -> Rule:
    """A schema's rule. If strict, it is refused for a keyword that cannot be enforced.

    `name` begins each path that is reported.
    """
    return _Rewriter(Subschema.root(schema, name), is_strict).rule()


@dataclass(frozen=True)
class _Scope:
    """What the schemas around a subschema mean for it."""

    tags: frozenset[str] = frozenset()  # the discriminators that its object must include
    is_shared: bool = False  # whether others describe the same instance, as in `allOf`


class _Rewriter:
    def __init__(self, root: Subschema, is_strict: bool) -> None:
        self._root = root
        self._is_strict = is_strict
        self._unenforced: dict[str, None] = {}
        self._refusals: dict[str, str] = {}
        self._references: dict[Any, str] = {}
        self._definitions: dict[str, Json | bool] = {}
        self._rewritten: list[tuple[Subschema, Json]] = []  # each after its own subschemas

    def rule(self) -> Rule:
        whole = self._rewrite(self._root, _Scope())
        if isinstance(whole, bool):
            raise self._root.error("nothing fits the schema")
        self._check_width()
        whole = whole | {"$defs": self._definitions} if self._definitions else whole
        if refusal := json_refusal(whole):
            raise self._located(refusal)
        return Rule(json_rule(whole), tuple(self._unenforced))

    def _located(self, refusal: str) -> RequestError:
        """llguidance's reason for refusing the whole, at the subschema that is to blame."""
        named = re.search(r":? \S*#/\$defs/(\d+)", refusal)
        for schema, node in self._rewritten:
            if named and node is self._definitions.get(named[1]):
                return schema.error(refusal.replace(named[0], ""))
            own = {key: node[key] for key in node if key in _WITHOUT_SUBSCHEMAS}
            if not named and (own_refusal := self._refusal(own)):
                return schema.error(own_refusal)
        return self._root.error(refusal)

    def _rewrite(self, schema: Subschema, scope: _Scope) -> Json | bool:
        if isinstance(schema.contents, bool):
            return schema.contents
        keywords = schema.keywords
        if keywords.get("not") in ({}, True):  # Zod's `never`
            return False
        own = keywords.keys() - {"type", "discriminator"}
        is_shared = len(keywords.get("allOf", [])) > 1 or (own & set(_IN_PLACE) and len(own) > 1)
        inner = _Scope(is_shared=scope.is_shared or bool(is_shared))
        in_place = replace(inner, tags=scope.tags | _discriminators(schema))

        node: Json = {}  # in the schema's order, which decides the order of a reply's properties
        for keyword, value in keywords.items():
            if keyword in _AS_THEY_ARE:
                node[keyword] = value
            elif keyword == "$ref":
                node[keyword] = self._reference(schema.target, in_place)
            elif keyword in _IN_PLACE:
                _add(node, self._combination(schema, keyword, in_place))
            elif keyword in ("properties", "patternProperties"):
                node[keyword] = {n: self._rewrite(schema.child(keyword, n), inner) for n in value}
            elif keyword in ("items", "prefixItems") and isinstance(value, list):
                node[keyword] = [self._rewrite(each, inner) for each in schema.children(keyword)]
            elif keyword in ("items", "additionalItems", "additionalProperties"):
                node[keyword] = self._rewrite(schema.child(keyword), inner)
            elif keyword in _BEYOND_GRAMMARS:
                self._leave_out(schema, keyword)

        self._constrain_number(schema, node)
        self._constrain_string(schema, node)
        self._constrain_key_patterns(schema, node, inner.is_shared)
        self._constrain_keys(schema, node)
        self._constrain_count(schema, node, scope.tags)
        if keywords.get("uniqueItems") and node.get("maxItems", 2) > 1:
            node = self._as_set(schema, node)
        self._rewritten.append((schema, node))
        return node

    def _reference(self, target: Subschema, scope: _Scope) -> str:
        key = (id(target.resolved.contents), scope)
        if key not in self._references:
            name = self._references[key] = str(len(self._references))
            self._definitions[name] = self._rewrite(target.resolved, scope)
        return f"#/$defs/{self._references[key]}"

    def _defined(self, schema: Subschema, node: Json) -> Json:
        """A reference to `node`, so that a long one is written once however often it is used."""
        if (key := json.dumps(node)) not in self._references:
            name = self._references[key] = str(len(self._references))
            self._definitions[name] = node
            self._rewritten.append((schema, node))
        return {"$ref": f"#/$defs/{self._references[key]}"}

    def _combination(self, schema: Subschema, keyword: str, scope: _Scope) -> Json:
        members = schema.children(keyword)
        if keyword == "oneOf":
            required = scope.tags.union(schema.keywords.get("required", []))
            if not all(a.excludes(b, required) for a, b in combinations(members, 2)):
                self._leave_out(schema, keyword)
        if keyword == "anyOf":
            members = _with_decimals_as_numbers(members)
        nodes = [self._rewrite(member, scope) for member in members]
        return {"allOf" if keyword == "allOf" else "anyOf": nodes}

    def _constrain_number(self, schema: Subschema, node: Json) -> None:
        keywords, largest = schema.keywords, _LARGEST["number"]
        if keywords.get("multipleOf", 1) <= 0:
            raise schema.error("it must be over 0", "multipleOf")
        given = {key: keywords[key] for key in (*_BOUNDS, "multipleOf") if key in keywords}
        for keyword in given.keys() & _BOUNDS:
            if abs(bound := given[keyword]) > largest and (bound < 0) == (keyword in _BOUNDS[:2]):
                given[keyword] = -largest if bound < 0 else largest
        if given and not self._is_enforceable({"type": "number"} | given):
            for keyword, value in list(given.items()):
                if not self._is_enforceable({"type": "number", keyword: value}):
                    self._leave_out(schema, keyword)
                    del given[keyword]
        node |= given

    def _constrain_string(self, schema: Subschema, node: Json) -> None:
        if "maxLength" in node:
            node["maxLength"] = min(node["maxLength"], _LARGEST["length"])
        lengths = {"type": "string"} | {key: node[key] for key in _LENGTHS if key in node}
        kept: list[Json] = []
        for keyword, patterns in _patterns(schema).items():
            parts = [{"pattern": pattern} for pattern in patterns or ()]
            if parts and self._is_enforceable(lengths | {"allOf": kept + parts}):
                kept += parts
                for part in parts:
                    _add(node, part if keyword == "pattern" else self._defined(schema, part))
            elif keyword == "pattern" and (problem := _syntax_error(parts)):
                raise schema.error(problem, keyword)
            else:
                self._leave_out(schema, keyword)

    def _constrain_key_patterns(self, schema: Subschema, node: Json, is_shared: bool) -> None:
        if not (patterns := node.get("patternProperties")):
            return
        if not self._is_enforceable({"patternProperties": dict.fromkeys(patterns, True)}):
            self._leave_out(schema, "patternProperties")
            del node["patternProperties"]
            node.pop("additionalProperties", None)  # it would now apply to those keys too
        elif not is_shared and node.keys().isdisjoint(["properties", "required"]):
            node.setdefault("additionalProperties", False)  # Pydantic means it, and does not say so

    def _constrain_keys(self, schema: Subschema, node: Json) -> None:
        """A keyed dictionary becomes an object with those properties, or that pattern of them."""
        if "propertyNames" not in schema.keywords:
            return
        names = schema.child("propertyNames").resolved
        if "string" in names.types and names.keywords.keys() <= {"type"}:
            return
        if "properties" in node or "patternProperties" in schema.keywords:
            self._leave_out(schema, "propertyNames")
            return
        value = node.get("additionalProperties", True)
        options = names.children("anyOf") if names.keywords.keys() == {"anyOf"} else [names]
        listed = [option.values for option in options]
        if None not in listed:
            keys = [key for values in listed for key in (values or {}).values()]
            shared = self._defined(schema, value) if isinstance(value, dict) else value
            spelled = (key if isinstance(key, str) else json.dumps(key) for key in keys)
            node |= {"properties": dict.fromkeys(spelled, shared), "additionalProperties": False}
        elif (pattern := _one_pattern(names)) and self._is_enforceable({"pattern": pattern}):
            node |= {"patternProperties": {pattern: value}, "additionalProperties": False}
        else:
            self._leave_out(schema, "propertyNames")

    def _constrain_count(self, schema: Subschema, node: Json, tags: frozenset[str]) -> None:
        """Says which properties an object must have, and how many."""
        properties = node.get("properties", {})
        if present := sorted(tags.intersection(properties)):
            node["required"] = list(dict.fromkeys([*node.get("required", []), *present]))
        is_closed = node.get("additionalProperties") is False and "patternProperties" not in node
        if is_closed and node.get("maxProperties", -1) >= len(properties):
            del node["maxProperties"]
        if not (counts := [keyword for keyword in _COUNTS if keyword in node]):
            return
        self._root.document.spend(len(properties) ** 2 // 10)  # as llguidance's time grows
        outline = {"type": "object", "properties": dict.fromkeys(properties, True)}
        outline |= {key: node[key] for key in ("required", *counts) if key in node}
        if not self._is_enforceable(outline | {"additionalProperties": not is_closed}):
            for keyword in counts:
                self._leave_out(schema, keyword)
                del node[keyword]

    def _as_set(self, schema: Subschema, node: Json) -> Json:
        has_one_kind = isinstance(node.get("items"), dict) and "prefixItems" not in node
        values = schema.child("items").values if has_one_kind else None
        counts = (node.get("minItems", 0), node.get("maxItems", _MAX_SETS))
        if values is None or not (sets := _sets(list(values.values()), *counts)):
            self._leave_out(schema, "uniqueItems")
            return node
        options = [self._defined(schema, {"enum": sets})]
        if others := sorted(schema.types - {"array"}):
            options.append({"type": others})
        rest = {key: node[key] for key in node if key not in ("items", "minItems", "maxItems")}
        _add(rest, {"anyOf": options})
        return rest

    def _check_width(self) -> None:
        """Refuses now what the parser would give up on in the middle of a reply."""
        widths = Widths(self._definitions)
        for schema, node in self._rewritten:
            if widths.of(node) > MAX_WIDTH:
                raise schema.error(f"it has over {MAX_WIDTH} optional properties and alternatives")

    def _is_enforceable(self, node: Json) -> bool:
        """Whether llguidance takes it. That nothing fits is no fault in an optional part."""
        refusal = self._refusal(node)
        return not refusal or refusal.startswith("Unsatisfiable")

    def _refusal(self, node: Json) -> str:
        if (key := json.dumps(node)) not in self._refusals:
            self._root.document.spend(_CHECK_STEPS)
            self._refusals[key] = json_refusal(node)
        return self._refusals[key]

    def _leave_out(self, schema: Subschema, keyword: str) -> None:
        if self._is_strict:
            raise schema.error(
                "this cannot be enforced, so a strict schema cannot have it", keyword
            )
        self._unenforced[schema.path(keyword)] = None


def _add(node: Json, condition: Json) -> None:
    if condition.keys().isdisjoint(node):
        node |= condition
    else:
        node["allOf"] = [*node.get("allOf", []), condition]


def _discriminators(schema: Subschema) -> set[str]:
    """The name of a union's tag, which Pydantic needs in a reply even if it has a default."""
    match schema.keywords.get("discriminator"):
        case {"propertyName": str(name)}:
            return {name}
    return set()


def _with_decimals_as_numbers(members: list[Subschema]) -> list[Subschema]:
    """Merges the two members that Pydantic writes for a Decimal: its bounds, and its digits."""
    merged: list[Subschema] = []
    for member in members:
        digits = decimal_digits(member.keywords.get("pattern", ""))
        if digits is None or not merged or merged[-1].types != {"number"}:
            merged.append(member)
        elif digits:
            merged[-1] = replace(merged[-1], contents=merged[-1].contents | {"anyOf": digits})
    return merged


def _patterns(schema: Subschema) -> dict[str, list[str] | None]:
    """For each keyword that constrains a text: the patterns to match, or None if none is known."""
    keywords = schema.keywords
    patterns: dict[str, list[str] | None] = {}
    if "pattern" in keywords:
        patterns["pattern"] = translated(keywords["pattern"])
    keyword = "format" if "format" in keywords else "contentEncoding"
    name = keywords.get(keyword)
    # Zod names a format of its own beside the pattern that defines it, and its times have no zone.
    is_defined = any("pattern" in each.keywords for each in [schema, *schema.children("allOf")])
    if name is None or (is_defined and (name not in STANDARD or name == "time")):
        return patterns
    if "enum" in keywords or "const" in keywords:
        return patterns
    if pattern := format_pattern(name, keywords.get("maxLength")):
        patterns[keyword] = [pattern]
    elif name not in ANY_TEXT and keyword == "format":
        patterns[keyword] = None
    return patterns


def _one_pattern(schema: Subschema) -> str | None:
    """A pattern that says all that a schema says of a text, if one does."""
    keywords = schema.keywords
    given = keywords.keys() - {"type"}
    if "string" not in schema.types:
        return None
    if given <= set(_LENGTHS):
        return rf"^[\s\S]{{{keywords.get('minLength', 0)},{keywords.get('maxLength', '')}}}$"
    if given <= {"pattern", "format"}:
        patterns = next(iter(_patterns(schema).values()), ["^"])
        return patterns[0] if patterns and len(patterns) == 1 else None
    return None


def _syntax_error(parts: list[Json]) -> str:
    """What is wrong with a pattern that no dialect takes."""
    refusal = json_refusal({"allOf": parts})
    return refusal if re.search("unclosed|unopened|invalid|missing expression", refusal) else ""


def _sets(values: list[Any], least: int, most: int) -> list[list[Any]] | None:
    """Every array of distinct values: in any order, or failing that in the order given."""
    sizes = range(max(least, 0), min(most, len(values)) + 1)
    for arranged in (permutations, combinations):
        arrays = (list(each) for size in sizes for each in arranged(values, size))
        sets = list(islice(arrays, _MAX_SETS + 1))
        if len(sets) <= _MAX_SETS and len(json.dumps(sets)) <= _MAX_SET_CHARACTERS:
            return sets
    return None
