"""Reads an operator's YAML files, within limits, naming the file and line that are at fault."""

from collections.abc import Hashable, Iterator
from pathlib import Path
from typing import Any

import yaml

from lockstep.engine.errors import StartupError

MAX_FILE_BYTES = 2**20
_MAX_VALUES = 100_000  # an alias counts each time it is used
_MAX_DEPTH = 16


class TextLoader(yaml.SafeLoader):
    """Leaves numbers and dates as text, for a schema to read: `revision: 1.10` is not 1.1.

    A key may be in any case, with hyphens or underscores, but not repeated.
    """

    def plain_key(self, key: str) -> str:
        return key.lower().replace("-", "_")

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, Any]:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                key.value = self.plain_key(key.value)
                if key.value in seen:
                    raise yaml.MarkedYAMLError(
                        problem=f"{key.value} is set twice", problem_mark=key.start_mark
                    )
                seen.add(key.value)
        return super().construct_mapping(node, deep)


for _kind in ("int", "float", "bool", "timestamp"):
    TextLoader.add_constructor(f"tag:yaml.org,2002:{_kind}", lambda _, node: node.value)


def read_yaml_file(
    path: Path, loader: type[yaml.SafeLoader] = yaml.SafeLoader, may_be_empty: bool = False
) -> dict[str, Any]:
    try:
        with path.expanduser().open("rb") as file:
            if len(content := file.read(MAX_FILE_BYTES + 1)) > MAX_FILE_BYTES:
                raise StartupError(f"{path} is over {MAX_FILE_BYTES} bytes")
        settings = yaml.load(content, loader)
        _count_values(settings, iter(range(_MAX_VALUES)), _MAX_DEPTH)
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
    if settings is None and may_be_empty:
        return {}
    if not isinstance(settings, dict):
        raise StartupError(f"{path} must hold settings, as lines of `key: value`")
    return settings


def _count_values(value: Any, budget: Iterator[int], depth: int) -> None:
    if next(budget, None) is None or depth == 0:
        raise OverflowError
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            _count_values(item, budget, depth - 1)
