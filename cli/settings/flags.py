"""Flags made from a pydantic schema, so that a setting is declared once."""

import argparse
from functools import partial
from typing import Any, Literal, get_args, get_origin

from pydantic import BaseModel

from lockstep.cli.settings.spellings import plain_setting
from lockstep.engine.vllm_settings import IDLE_SWITCHES, VLLM_NAMES

_SHORT_SPELLINGS = {
    "tensor_parallel_size": ["--tp", "-tp"],
    "quantization": ["-q"],
    "data_parallel_size": ["-dp"],
    "pipeline_parallel_size": ["--pp", "-pp"],
}
_METAVARS = {  # by the last word of a setting's name
    "timeout": "SECONDS",
    "delay": "SECONDS",
    "share": "SHARE",
    "utilization": "SHARE",
    "template": "FILE",
    "file": "FILE",
    "config": "JSON",
    "overrides": "JSON",
    "host": "ADDRESS",
    "kwargs": "JSON",
    "lifetime": "SECONDS",
    "hosts": "NAMES",
    "domains": "NAMES",
    "aliases": "NAMES",
    "origins": "SITES",
    "modules": "NAME=PATH",
    "size": "GIB",
    "endpoint": "URL",
}


def add_flags(
    parser: argparse.ArgumentParser,
    schema: type[BaseModel],
    unlisted: bool = False,
    several: tuple[str, ...] = (),
) -> None:
    """Adds a flag for each setting. `unlisted` adds only optional ones, and hides their help.

    The settings that `several` names take one value or more.
    """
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
        if field.annotation in (bool, bool | None):
            options["action"] = argparse.BooleanOptionalAction
        else:
            options["type"] = partial(plain_setting, name)
            if name in (*several, "lora_modules"):
                options["nargs"] = "+"
            if get_origin(field.annotation) in (list, dict):
                options["action"] = "extend"
            if get_origin(field.annotation) is Literal:
                options["choices"] = get_args(field.annotation)
            else:
                options["metavar"] = "N" if "int" in repr(field.annotation) else _metavar(name)
        parser.add_argument(flag_name(name), *_SHORT_SPELLINGS.get(name, []), **options)


def add_vllm_flags(parser: argparse.ArgumentParser) -> None:
    for name in VLLM_NAMES:
        options: dict[str, Any] = {"type": partial(plain_setting, name)}
        if name in IDLE_SWITCHES:
            options = {"action": argparse.BooleanOptionalAction}
        spellings = flag_name(name), *_SHORT_SPELLINGS.get(name, [])
        parser.add_argument(*spellings, help=argparse.SUPPRESS, **options)


def given_vllm_flags(options: argparse.Namespace) -> dict[str, Any]:
    return {name: value for name in VLLM_NAMES if (value := getattr(options, name)) is not None}


def _metavar(name: str) -> str:
    return _METAVARS.get(name.rpartition("_")[2], "NAME")


def given_flags(options: argparse.Namespace, schema: type[BaseModel]) -> dict[str, Any]:
    values = {
        name: getattr(options, f"named_{name}", None) or getattr(options, name)
        for name in schema.model_fields
    }
    return {name: _flat(value) for name, value in values.items() if value is not None}


def _flat(value: Any) -> Any:
    """Each of a flag's several values may itself be a list, with commas."""
    is_nested = isinstance(value, list) and value and all(isinstance(it, list) for it in value)
    return [item for each in value for item in each] if is_nested else value


def flag_name(name: str) -> str:
    return "MODEL" if name == "model" else "--" + name.replace("_", "-")
