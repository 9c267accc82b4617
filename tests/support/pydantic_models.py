"""Seeded Pydantic models, made of the types whose JSON schema says all that they check."""

import datetime
import enum
import ipaddress
import pathlib
import random
import uuid
from decimal import Decimal
from itertools import count
from typing import Annotated, Literal, NamedTuple

import pydantic
from pydantic import BaseModel, ConfigDict, Field, create_model


class Colour(enum.Enum):
    RED = "red"
    GREEN = "緑"
    BLUE = 'b"/~'


class Level(enum.IntEnum):
    LOW = 1
    HIGH = 20


class Point(NamedTuple):
    x: int
    label: str = ""


class Leaf(BaseModel):
    kind: Literal["leaf"] = "leaf"


class Negation(BaseModel):
    kind: Literal["not", "¬"] = "not"
    operand: "Expression"


Expression = Annotated[Leaf | Negation, Field(discriminator="kind")]


class Tree(BaseModel):
    children: list["Tree"] = Field(max_length=1, description="Its own kind")
    parent: "Tree | None" = None


KEYS = [
    str,
    Colour,
    Level,
    Literal["a", "b"],
    Literal["only"],
    uuid.UUID,
    pydantic.UUID4,
    datetime.date,
    pathlib.Path,
    pydantic.constr(pattern="^k[0-9]$"),
    pydantic.constr(min_length=1, max_length=3),
]
FEW_VALUED = [bool, Colour, Level, Literal["a", 1, None], Literal[tuple("abcdefg")]]
LEAVES = [
    *KEYS,
    *FEW_VALUED,
    *(int, float, bytes, None, Point, Tree, Expression),
    *(datetime.datetime, datetime.time, datetime.timedelta, pydantic.AwareDatetime),
    *(pydantic.UUID1, pydantic.UUID5, pydantic.SecretStr, pydantic.Base64Bytes),
    *(pydantic.Base64UrlBytes, pydantic.AnyUrl, pydantic.HttpUrl, pydantic.JsonValue),
    *(pydantic.IPvAnyAddress, pydantic.IPvAnyInterface, pydantic.IPvAnyNetwork),
    *(ipaddress.IPv4Address, ipaddress.IPv4Interface, ipaddress.IPv4Network),
    *(ipaddress.IPv6Address, ipaddress.IPv6Interface, ipaddress.IPv6Network),
    pydantic.conbytes(min_length=1, max_length=3),
    pydantic.conint(gt=-7, le=130, multiple_of=3),
    pydantic.conint(ge=-(2**63), lt=2**64),
    pydantic.confloat(ge=0.5, le=1e308),
    Annotated[int | float, Field(ge=1, le=5)],
    pydantic.constr(pattern=r"^[\w-]{2}/\d+$", max_length=5),
    Annotated[dict[Colour, bool], Field(min_length=1, max_length=3)],
    pydantic.conset(Colour, min_length=2),
]
# Pydantic 2.14 writes a Decimal as any number or any string, which says nothing of either.
DECIMALS = [
    Decimal,
    pydantic.condecimal(max_digits=5, decimal_places=2),
    pydantic.condecimal(max_digits=5),
    pydantic.condecimal(decimal_places=2),
    pydantic.condecimal(gt=0, le=10),
]
_NAMES = ["a", "ab", "type", "description", "properties", "$ref", "名", 'q"/~', "required"]


def generated_model(seed):
    chance, numbers = random.Random(seed), count()

    def model(depth, **fields):
        for name in chance.sample(_NAMES, chance.randint(1, 3)):
            field = Field(chance.choice([..., ..., None]), alias=name, description="説明")
            fields[f"field_{next(numbers)}"] = (annotation(depth - 1), field)
        config = ConfigDict(extra=chance.choice(["ignore", "forbid"]))
        return create_model(f"Model{next(numbers)}", __config__=config, **fields)

    def tagged_union(depth):
        tags = chance.choice([("x", "y"), (1, 2)])
        first, second = (model(depth, tag=(Literal[tag], tag)) for tag in tags)
        return Annotated[first | second, Field(discriminator="tag")]

    def annotation(depth):
        def inner():
            return annotation(depth - 1)

        if depth <= 0 or chance.random() < 0.3:
            return chance.choice(LEAVES)
        return chance.choice(
            [
                lambda: pydantic.conlist(inner(), min_length=1, max_length=2),
                lambda: tuple[inner(), inner()],
                lambda: tuple[inner(), ...],
                lambda: chance.choice([set, frozenset])[chance.choice(FEW_VALUED)],
                lambda: dict[chance.choice(KEYS), inner()],
                lambda: list[inner()] | None,
                lambda: model(depth) | list[inner()] | bool,
                lambda: tagged_union(depth),
                lambda: model(depth),
            ]
        )()

    return model(depth=3)
