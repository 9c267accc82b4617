"""Reads a checkpoint's small files, naming the file when one is at fault."""

import json
from pathlib import Path
from typing import Any

from lockstep.engine.errors import StartupError

_LFS_POINTER = b"version https://git-lfs"


def require_file(path: Path) -> Path:
    if path.is_symlink() and not path.exists():
        raise StartupError(f"{path} is a link to {path.readlink()}, which is missing")
    if not path.is_file():
        raise StartupError(f"{path} is missing")
    with path.open("rb") as file:
        if file.read(len(_LFS_POINTER)) == _LFS_POINTER:
            raise StartupError(f"{path} is a Git LFS pointer, not the file: run `git lfs pull`")
    return path


def read_json_value(path: Path) -> Any:
    try:
        return json.loads(require_file(path).read_bytes())
    except (ValueError, RecursionError) as error:
        raise StartupError(f"{path} is not valid JSON: {error}") from error


def read_json(path: Path) -> dict[str, Any]:
    if not isinstance(content := read_json_value(path), dict):
        raise StartupError(f"{path} does not hold a JSON object")
    return content


def read_optional_json(path: Path) -> dict[str, Any]:
    return read_json(path) if path.exists() or path.is_symlink() else {}
