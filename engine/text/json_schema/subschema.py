"""A part of a JSON schema: its keywords, its place, and what can be told of its instances."""

import json
from collections.abc import Set
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any
from urllib.parse import unquote

from referencing import Anchor, Registry, Specification
from referencing.exceptions import Unresolvable

from lockstep.engine.errors import RequestError

if TYPE_CHECKING:
    from referencing._core import Resolver

Json = dict[str, Any]

MAX_DEPTH = 200  # llguidance recurses through subschemas and references, and can exhaust its stack

_TYPES = frozenset({"null", "boolean", "number", "string", "array", "object"})
_SCHEMA, _NUMBER = (dict, bool), (int, float)

# By the type of instance that they constrain: the keywords, and the forms that their values take.
_KEYWORDS: dict[str | None, dict[str, tuple[type, ...]]] = {
    None: {
        "type": (str, list),
        "const": (object,),
        "discriminator": (object,),
        **dict.fromkeys(["$ref", "$dynamicRef", "$recursiveRef"], (str,)),
        **dict.fromkeys(["enum", "allOf", "anyOf", "oneOf"], (list,)),
        **dict.fromkeys(["not", "if"], _SCHEMA),
    },
    "number": dict.fromkeys(
        ["minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"], _NUMBER
    ),
    "string": {
        **dict.fromkeys(["minLength", "maxLength"], (int,)),
        **dict.fromkeys(["pattern", "format", "contentEncoding"], (str,)),
        "contentSchema": _SCHEMA,
    },
    "array": {
        "items": (*_SCHEMA, list),
        "prefixItems": (list,),
        "uniqueItems": (bool,),
        **dict.fromkeys(["minItems", "maxItems"], (int,)),
        **dict.fromkeys(["additionalItems", "unevaluatedItems", "contains"], _SCHEMA),
    },
    "object": {
        "required": (list,),
        **dict.fromkeys(["minProperties", "maxProperties"], (int,)),
        **dict.fromkeys(["properties", "patternProperties"], (dict,)),
        **dict.fromkeys(["dependencies", "dependentRequired", "dependentSchemas"], (dict,)),
        **dict.fromkeys(
            ["additionalProperties", "unevaluatedProperties", "propertyNames"], _SCHEMA
        ),
    },
}
# Pydantic leaves its own names on a union of numbers.
_PYDANTIC_BOUNDS = {
    "ge": "minimum",
    "le": "maximum",
    "gt": "exclusiveMinimum",
    "lt": "exclusiveMaximum",
    "multiple_of": "multipleOf",
}
_FORMS = {dict: "an object", list: "an array", str: "a string", int: "a number", bool: "a boolean"}


def _text_at(contents: Any, key: str) -> str:
    text = contents.get(key) if isinstance(contents, dict) else None
    return text if isinstance(text, str) else ""


def _anchors(draft: Specification[Any], contents: Any) -> list[Anchor[Any]]:
    name = _text_at(contents, "$anchor") or _text_at(contents, "$id").partition("#")[2]
    resource = draft.create_resource(contents)
    return [Anchor(name, resource)] if name else []  # type: ignore[call-arg]  # mypy misreads it


# Generators mix the drafts, and clients strip `$schema`, so references are read alike in all.
_ANY_DRAFT: Specification[Any] = Specification(  # type: ignore[call-arg]  # mypy misreads it
    name="any draft",
    id_of=lambda contents: _text_at(contents, "$id").partition("#")[0] or None,
    subresources_of=lambda contents: [
        each
        for each in (contents.values() if isinstance(contents, dict) else contents)
        if isinstance(each, dict | list)
    ],
    anchors_in=_anchors,
    maybe_in_subresource=lambda segments, resolver, subresource: resolver.in_subresource(
        subresource
    ),
)


def type_of(value: Any) -> str:
    names = {bool: "boolean", int: "number", float: "number", str: "string", dict: "object"}
    return "null" if value is None else names.get(type(value), "array")


@dataclass
class Document:
    """A whole schema. References let a short one stand for a vast one, so work on it is counted."""

    name: str  # if a request has several
    steps_left: int = 500_000

    def spend(self, steps: int) -> None:
        self.steps_left -= steps
        if self.steps_left < 0:
            raise RequestError(f"grammar: at {self.name}#: the schema is too large", "grammar")


@dataclass(frozen=True)
class Subschema:
    """A schema at one place in its document."""

    contents: Any
    document: Document
    pointer: str
    resolver: "Resolver[Any]"
    depth: int = 0

    @classmethod
    def root(cls, contents: Json, name: str) -> "Subschema":
        registry: Registry[Any] = Registry()  # it fetches nothing
        resolver = registry.resolver_with_root(_ANY_DRAFT.create_resource(contents))
        return cls(contents, Document(name), "#", resolver)

    def path(self, *steps: str | int) -> str:
        """Such as `brew#/properties/kind`."""
        escaped = (str(step)[:80].replace("~", "~0").replace("/", "~1") for step in steps)
        return "/".join([self.document.name + self.pointer, *escaped])

    def error(self, problem: str, *steps: str | int) -> RequestError:
        path = self.path(*steps)
        path = path if len(path) < 600 else f"{path[:200]}...{path[-400:]}"
        return RequestError(f"grammar: at {path}: {problem}", "grammar")

    def child(self, *steps: str | int) -> "Subschema":
        contents = self.contents
        for step in steps:
            contents = contents[step]
        return self._at(contents, self.path(*steps).removeprefix(self.document.name))

    def children(self, keyword: str) -> list["Subschema"]:
        return [self.child(keyword, n) for n in range(len(self.keywords.get(keyword, [])))]

    @cached_property
    def target(self) -> "Subschema":
        """What its `$ref` names."""
        reference = self.keywords["$ref"]
        self.document.spend(20)
        try:
            found = self.resolver.lookup(reference)
        except (Unresolvable, ValueError, TypeError, AttributeError):  # a pointer into a scalar
            raise self.error(f"there is no {reference[:200]} in the schema", "$ref") from None
        return self._at(found.contents, unquote(reference[:200]), found.resolver)

    @cached_property
    def resolved(self) -> "Subschema":
        """Itself, or its target if it is only a reference."""
        return self.target.resolved if self.keywords.keys() == {"$ref"} else self

    @cached_property
    def types(self) -> frozenset[str]:
        """The types that it declares, with integers counted as numbers."""
        declared = self.contents.get("type") if isinstance(self.contents, dict) else None
        if declared is None:
            return frozenset() if self.contents is False else _TYPES
        names = list(map(str, declared if isinstance(declared, list) else [declared]))
        if unknown := [name for name in names if name not in (*_TYPES, "integer")]:
            raise self.error(f"{unknown[0][:80]} is not a JSON type", "type")
        return frozenset("number" if name == "integer" else name for name in names)

    @cached_property
    def keywords(self) -> Json:
        """Those that constrain an instance: no annotations, no nulls, none for other types."""
        if isinstance(self.contents, bool):
            return {}
        self.document.spend(len(self.contents))
        forms = {
            keyword: form
            for kind, table in _KEYWORDS.items()
            if kind is None or kind in self.types
            for keyword, form in table.items()
        }
        keywords: Json = {}
        for keyword, value in self.contents.items():
            if keyword in _PYDANTIC_BOUNDS and type(value) in _NUMBER:
                keyword = _PYDANTIC_BOUNDS[keyword]
            if keyword not in forms or (value is None and keyword != "const"):
                continue
            if not isinstance(value, forms[keyword]):
                raise self.error(f"it must be {_FORMS[forms[keyword][0]]}", keyword)
            keywords[keyword] = value
        if not all(isinstance(name, str) for name in keywords.get("required", [])):
            raise self.error("it must list names", "required")
        return keywords

    @cached_property
    def values(self) -> dict[tuple[str, Any], Any] | None:
        """All its instances, if they can be listed, each under a key that equal ones share."""
        schema = self.resolved
        keywords = schema.keywords
        listed: list[Any]
        if keywords.keys() - {"type"} == {"const"}:
            listed = [keywords["const"]]
        elif keywords.keys() - {"type"} == {"enum"}:
            listed = keywords["enum"]
        elif keywords.keys() <= {"type"} and schema.types <= {"boolean", "null"}:
            listed = [False, True, None]
        else:
            return None
        self.document.spend(len(listed))
        return {_key(each): each for each in listed if type_of(each) in schema.types}

    @cached_property
    def branches(self) -> list["Subschema"]:
        """Schemas one of which each of its instances fits: those of its unions, or itself."""
        schema = self.resolved
        options = schema.children("anyOf") or schema.children("oneOf")
        return [leaf for option in options for leaf in option.branches] if options else [schema]

    @cached_property
    def properties(self) -> dict[str, "Subschema"]:
        names = self.keywords.get("properties", {})
        return {name: self.child("properties", name) for name in names}

    def _property(self, name: str) -> "Subschema":
        """A schema that the named property fits, wherever an instance has it."""
        rest = self.keywords.get("additionalProperties")
        is_closed = rest is False and "patternProperties" not in self.keywords
        return self.properties.get(name) or self._at(not is_closed, self.pointer)

    def excludes(self, other: "Subschema", required: Set[str], levels: int = 3) -> bool:
        """Whether it is plain that nothing fits both, of what has the `required` properties."""
        return all(
            ours._excludes_branch(theirs, required, levels)
            for ours in self.branches
            for theirs in other.branches
        )

    def _excludes_branch(self, other: "Subschema", required: Set[str], levels: int) -> bool:
        self.document.spend(1)
        if self.values is not None and other.values is not None:
            return self.values.keys().isdisjoint(other.values)
        if (shared := self.types & other.types) != {"object"} or not levels:
            return not shared
        names = [*required, *self.keywords.get("required", []), *other.keywords.get("required", [])]
        return any(
            self._property(name).excludes(other._property(name), set(), levels - 1)
            for name in names
        )

    def _at(
        self, contents: Any, pointer: str, resolver: "Resolver[Any] | None" = None
    ) -> "Subschema":
        resolver = resolver or self.resolver.in_subresource(_ANY_DRAFT.create_resource(contents))
        self.document.spend(10)
        schema = Subschema(contents, self.document, pointer, resolver, self.depth + 1)
        if not isinstance(contents, _SCHEMA):
            raise schema.error("a schema must be an object or a boolean")
        if schema.depth > MAX_DEPTH:
            raise schema.error(f"it is over {MAX_DEPTH} subschemas and references deep")
        return schema


def _key(value: Any) -> tuple[str, Any]:
    is_scalar = not isinstance(value, dict | list)
    return type_of(value), value if is_scalar else json.dumps(value, sort_keys=True)
