"""Flags made from a pydantic schema, so that a setting is declared once."""

import argparse
from functools import partial
from typing import Any, Literal, get_args, get_origin

from pydantic import BaseModel

from lockstep.cli.settings.spellings import plain_setting

_SHORT_SPELLINGS = {"tensor_parallel_size": ["--tp", "-tp"], "quantization": ["-q"]}
_METAVARS = {  # by the last word of a setting's name
    "timeout": "SECONDS",
    "delay": "SECONDS",
    "share": "SHARE",
    "utilization": "SHARE",
    "template": "FILE",
    "config": "JSON",
    "overrides": "JSON",
    "host": "ADDRESS",
    "hosts": "NAMES",
}


def add_flags(
    parser: argparse.ArgumentParser, schema: type[BaseModel], unlisted: bool = False
) -> None:
    """Adds a flag for each setting. `unlisted` adds only optional ones, and hides their help."""
    for name, field in schema.model_fields.items():
        if field.is_required() and unlisted:
            continue
        if field.is_required():  # either in its place or by name
            either = parser.add_mutually_exclusive_group()
            either.add_argument(name, nargs="?", metavar=name.upper(), help=field.description)
            either.add_argument(f"--{name}", dest=f"named_{name}", help=argparse.SUPPRESS)
            continue
        default = "" if field.default in (None, []) else f" (default: {field.default})"
        help = argparse.SUPPRESS if unlisted else f"{field.description}{default}"
        options: dict[str, Any] = {"help": help, "dest": name}
        if field.annotation is bool:
            options["action"] = argparse.BooleanOptionalAction
        else:
            options["type"] = partial(plain_setting, name)
            if get_origin(field.annotation) is list:
                options["action"] = "extend"
            if get_origin(field.annotation) is Literal:
                options["choices"] = get_args(field.annotation)
            else:
                options["metavar"] = "N" if "int" in repr(field.annotation) else _metavar(name)
        parser.add_argument(flag_name(name), *_SHORT_SPELLINGS.get(name, []), **options)


def _metavar(name: str) -> str:
    return _METAVARS.get(name.rpartition("_")[2], "NAME")


def given_flags(options: argparse.Namespace, schema: type[BaseModel]) -> dict[str, Any]:
    values = {
        name: getattr(options, f"named_{name}", None) or getattr(options, name)
        for name in schema.model_fields
    }
    return {name: value for name, value in values.items() if value is not None}


def flag_name(name: str) -> str:
    return "MODEL" if name == "model" else "--" + name.replace("_", "-")
