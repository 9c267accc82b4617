"""Reads a YAML file of settings, in any of the spellings that flags allow."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import yaml

from lockstep.cli.settings.spellings import plain_setting
from lockstep.engine.errors import StartupError

MAX_FILE_BYTES = 2**20
_MAX_VALUES = 100_000  # an alias counts each time it is used
_MAX_DEPTH = 16
_SAME_KEYS = {"tp": "tensor_parallel_size"}
# Others' keys, whose case, types and nulls all matter.
_VERBATIM = ("hf_overrides", "default_chat_template_kwargs")


class _Loader(yaml.SafeLoader):
    """Leaves numbers and dates as text, for the schema to read: `revision: 1.10` is not 1.1."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, value in node.value:
            if isinstance(key, yaml.ScalarNode):
                name = key.value.lower().replace("-", "_")
                key.value = _SAME_KEYS.get(name, name)
                if key.value in seen:
                    raise yaml.MarkedYAMLError(
                        problem=f"{key.value} is set twice", problem_mark=key.start_mark
                    )
                seen.add(key.value)
                if key.value in _VERBATIM and value not in self.constructed_objects:
                    self.constructed_objects[value] = yaml.SafeLoader("").construct_document(value)
        return super().construct_mapping(node, deep)


for _kind in ("int", "float", "bool", "timestamp"):
    _Loader.add_constructor(f"tag:yaml.org,2002:{_kind}", lambda _, node: node.value)


def read_config_file(path: Path) -> dict[str, Any]:
    return _read(path, lambda content: _tidy(yaml.load(content, _Loader), "", *_limits()))


def read_yaml_file(path: Path) -> dict[str, Any]:
    """Another program's settings: held to the same limits, but left as they are written."""

    def load(content: bytes) -> Any:
        _tidy(settings := yaml.safe_load(content), "", *_limits())
        return settings

    return _read(path, load)


def _read(path: Path, load: Callable[[bytes], Any]) -> dict[str, Any]:
    try:
        with path.expanduser().open("rb") as file:
            if len(content := file.read(MAX_FILE_BYTES + 1)) > MAX_FILE_BYTES:
                raise StartupError(f"{path} is over {MAX_FILE_BYTES} bytes")
        settings = load(content)
    except OSError as error:
        raise StartupError(f"{path} cannot be read: {error.strerror}") from error
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise StartupError(f"{path}, line {line}: {error.problem}") from error
    except yaml.YAMLError as error:
        raise StartupError(f"{path} is not UTF-8 text: {' '.join(str(error).split())}") from error
    except ValueError as error:  # such as a date in a thirteenth month
        raise StartupError(f"{path} has a value that needs quotes: {error}") from error
    except (RecursionError, OverflowError):
        raise StartupError(
            f"{path} has over {_MAX_VALUES} values, or nests over {_MAX_DEPTH} deep"
        ) from None
    if not isinstance(settings, dict):
        raise StartupError(f"{path} must hold settings, as lines of `key: value`")
    return settings


def _limits() -> tuple[Iterator[int], int]:
    return iter(range(_MAX_VALUES)), _MAX_DEPTH


def _tidy(value: Any, key: str, budget: Iterator[int], depth: int) -> Any:
    """Respells the values within the limits, and leaves a key with no value to its default."""
    if next(budget, None) is None or depth == 0:
        raise OverflowError
    if isinstance(value, dict):
        items = ((name, _tidy(item, name, budget, depth - 1)) for name, item in value.items())
        tidied = {name: item for name, item in items if item is not None}
        return value if key in _VERBATIM else tidied
    if isinstance(value, list):
        return [_tidy(item, "", budget, depth - 1) for item in value]
    return plain_setting(key, value) if isinstance(value, str) else value
