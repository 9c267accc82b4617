"""In how many ways a reply may go on at one point.

They are the optional properties of an object, and the objects and arrays of a union. The parser
keeps items for each, and the time to find a mask grows faster than their number.
"""

from collections.abc import Mapping
from typing import Any

from lockstep.engine.text.json_schema.subschema import Json

MAX_WIDTH = 1000


class Widths:
    """Estimates them for the nodes of one rewritten schema, erring on the high side."""

    def __init__(self, definitions: Mapping[str, Any]) -> None:
        self._definitions = definitions
        self._known: dict[int, int] = {}
        self._total = 0  # bounds a sum, which may count one definition many times

    def of(self, node: Any) -> int:
        if not isinstance(node, dict):
            return 0
        if id(node) not in self._known:
            self._known[id(node)] = 0  # a reference may lead back here
            self._known[id(node)] = self._measure(node)
        return self._known[id(node)]

    def _measure(self, node: Json) -> int:
        properties, items = node.get("properties", {}), node.get("items", [])
        is_container = node.get("type") in ("object", "array") or bool(properties or items)
        own = len(properties.keys() - node.get("required", [])) or int(is_container)
        own += sum(isinstance(value, dict | list) for value in node.get("enum", []))
        self._total += own
        inside = [*properties.values(), *node.get("patternProperties", {}).values()]
        inside += [node.get("additionalProperties"), *node.get("prefixItems", [])]
        inside += items if isinstance(items, list) else [items]
        beside = [*node.get("anyOf", []), *node.get("allOf", [])]
        if "$ref" in node:
            beside.append({"$ref": node["$ref"]})
        width = max(own, *map(self.of, inside)) + sum(map(self._beside_others, beside))
        return min(width, self._total)

    def _beside_others(self, node: Any) -> int:
        """An object that begins with a constant parts from the rest of its union at once."""
        if isinstance(node, dict) and node.keys() == {"$ref"}:
            node = self._definitions[node["$ref"].rpartition("/")[2]]
        match list(node.get("properties", {}).items()) if isinstance(node, dict) else []:
            case [(name, {"const": _}), *_] if name in node.get("required", []):
                return min(self.of(node), 1)
        return self.of(node)
