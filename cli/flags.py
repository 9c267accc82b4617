"""Flags made from a pydantic schema, so that a setting is declared once."""

import argparse
from functools import partial
from typing import Any, Literal, TypeVar, get_args, get_origin

from pydantic import BaseModel, ValidationError

from lockstep.cli.spellings import plain_value
from lockstep.engine.errors import StartupError, first_problem

Config = TypeVar("Config", bound=BaseModel)

_SHORT_SPELLINGS = {"tensor_parallel_size": ["--tp", "-tp"]}


def add_flags(parser: argparse.ArgumentParser, schema: type[BaseModel]) -> None:
    for name, field in schema.model_fields.items():
        if field.is_required():  # either in its place or by name
            either = parser.add_mutually_exclusive_group(required=True)
            either.add_argument(name, nargs="?", metavar=name.upper(), help=field.description)
            either.add_argument(_flag(name), dest=f"named_{name}", help=argparse.SUPPRESS)
            continue
        default = "" if field.default is None else f" (default: {field.default})"
        options: dict[str, Any] = {"help": f"{field.description}{default}", "dest": name}
        if field.annotation is bool:
            options["action"] = argparse.BooleanOptionalAction
        elif get_origin(field.annotation) is Literal:
            options |= {"choices": get_args(field.annotation), "type": partial(_choice, name)}
        else:
            options["type"] = partial(plain_value, name)
            options["metavar"] = (
                "N" if int in (field.annotation, *get_args(field.annotation)) else "VALUE"
            )
        parser.add_argument(_flag(name), *_SHORT_SPELLINGS.get(name, []), **options)


def read_flags(options: argparse.Namespace, schema: type[Config]) -> Config:
    values = {
        name: getattr(options, f"named_{name}", None) or getattr(options, name)
        for name in schema.model_fields
    }
    try:
        return schema(**{name: value for name, value in values.items() if value is not None})
    except ValidationError as error:
        name, problem = first_problem(error)
        label = name.upper() if schema.model_fields[name].is_required() else _flag(name)
        raise StartupError(f"{label}: {problem}") from error


def _choice(name: str, value: str) -> str | None:
    return plain_value(name, value.lower())


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")
