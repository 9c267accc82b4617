"""Writes the chart's values.schema.json, from schema.yaml and the settings of a model."""

import json
from pathlib import Path
from typing import Any

import yaml

from lockstep.deployments.config import ModelConfig

Schema = dict[str, Any]

HERE = Path(__file__).parent
TARGET = HERE / "lockstep" / "values.schema.json"

_SET_BY_THE_CHART = ("device", "threads", "span_nodes")
_DECIMAL = r"^[0-9]*\.?[0-9]+$"


def values_schema() -> Schema:
    source = yaml.safe_load((HERE / "schema.yaml").read_text())
    rules = [(rule["when"], _at(rule["then"])) for rule in source.pop("rules")]
    settings = ModelConfig.model_json_schema(ref_template="#/definitions/{model}")
    source["definitions"] |= _for_helm(settings.get("$defs", {})) | {
        "settings": {
            "properties": {
                name: _for_helm(field)
                for name, field in settings["properties"].items()
                if name not in _SET_BY_THE_CHART
            }
        }
    }
    return {
        "$schema": "http://json-schema.org/draft-07/schema#",
        **_closed(source),
        "allOf": [{"if": _at(when), "then": then} for when, then in rules],
    }


def _at(rules: Schema) -> Schema:
    """From rules by dotted path, to one schema."""
    root: Schema = {}
    for path, rule in rules.items():
        place = root
        for name in path.split("."):
            place = place.setdefault("properties", {}).setdefault(name, {})
        place.update(rule)
    return root


def _for_helm(node: Any) -> Any:
    """Leaves out nulls, which Helm takes for deletions, and notes that would only go stale."""
    if isinstance(node, list):
        return list(map(_for_helm, node))
    if not isinstance(node, dict):
        return node
    notes = ("title", "description", "default", "format")
    node = {
        key: _for_helm(value)
        for key, value in node.items()
        if key not in notes or isinstance(value, dict)
    }
    match node:
        case {"anyOf": [only, {"type": "null"}]}:
            return only
        case {"type": "number"}:  # --set gives a fraction as text
            return node | {"type": ["number", "string"], "pattern": _DECIMAL}
    return node


def _closed(node: Any) -> Any:
    if not isinstance(node, dict):
        return node
    closing = {"type": "object", "additionalProperties": False} if "properties" in node else {}
    return closing | {key: _closed(value) for key, value in node.items()}


def _as_text(node: Any, indent: str = "", depth: int = 3) -> str:
    """JSON with a line for each value or rule, and not for each bracket."""
    inner = indent + "  "
    if depth == 0 or len(text := json.dumps(node)) < 80 or isinstance(node, str):
        return json.dumps(node)
    if isinstance(node, list):
        lines = [inner + json.dumps(item) for item in node]
    else:
        lines = [
            f'{inner}"{key}": {_as_text(value, inner, depth - (key != "properties"))}'
            for key, value in node.items()
        ]
    return text[0] + "\n" + ",\n".join(lines) + "\n" + indent + text[-1]


if __name__ == "__main__":
    TARGET.write_text(_as_text(values_schema()) + "\n")
