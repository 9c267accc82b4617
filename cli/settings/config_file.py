"""Reads a YAML file of settings, in any of the spellings that flags allow."""

from collections.abc import Hashable
from pathlib import Path
from typing import Any

import yaml

from lockstep.cli.settings.spellings import plain_setting
from lockstep.deployments.yaml_files import TextLoader, read_yaml_file

_SAME_KEYS = {"tp": "tensor_parallel_size", "pp": "pipeline_parallel_size"}
# Others' keys, whose case, types and nulls all matter.
_VERBATIM = ("hf_overrides", "mm_processor_kwargs", "default_chat_template_kwargs")
_ENTRY = "models[]"


class _Loader(TextLoader):
    def plain_key(self, key: str) -> str:
        name = super().plain_key(key)
        return _SAME_KEYS.get(name, name)

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, Any]:
        for key, value in node.value:
            is_verbatim = isinstance(key.value, str) and self.plain_key(key.value) in _VERBATIM
            if is_verbatim and value not in self.constructed_objects:
                self.constructed_objects[value] = yaml.SafeLoader("").construct_document(value)
        return super().construct_mapping(node, deep)


def read_config_file(path: Path) -> dict[str, Any]:
    settings: dict[str, Any] = _tidy(read_yaml_file(path, _Loader), "")
    return settings


def _tidy(value: Any, key: str) -> Any:
    """Respells the values, and leaves a key with no value to its default.

    A model's entry keeps such a key, as None, since it also undoes a shared setting.
    """
    if isinstance(value, dict) and key not in _VERBATIM:
        tidied = ((name, _tidy(item, name)) for name, item in value.items())
        return {name: item for name, item in tidied if item is not None or key == _ENTRY}
    if isinstance(value, list):
        return [_tidy(item, _ENTRY if key == "models" else "") for item in value]
    return plain_setting(key, value) if isinstance(value, str) else value
