"""The file of named API keys, and what each may do."""

from collections import Counter
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    field_validator,
    model_validator,
)

from lockstep.deployments.frontend.keys import EMPTY_DIGEST, KEY_PATTERN, Rights, digest_of
from lockstep.deployments.yaml_files import TextLoader, read_yaml_file
from lockstep.engine.errors import StartupError, first_problem

MAX_NAMED_KEYS = 1024

_one_or_more = BeforeValidator(lambda value: [value] if isinstance(value, str) else value)
_Rate = Annotated[int, Field(ge=1, le=10**12)]


class _Entry(BaseModel):
    """One holder. Several keys under one name are for rotation."""

    model_config = ConfigDict(extra="forbid")

    name: str = Field(pattern=r"^[\w@+.-]([\w@+. -]{0,62}[\w@+.-])?$")
    key: Annotated[list[Annotated[str, Field(pattern=KEY_PATTERN)]], _one_or_more] = []
    sha256: Annotated[list[Annotated[str, Field(pattern="^[0-9a-fA-F]{64}$")]], _one_or_more] = []
    models: Annotated[list[str] | None, _one_or_more] = None
    requests_per_minute: _Rate | None = None
    tokens_per_minute: _Rate | None = None
    admin: bool = False

    @property
    def digests(self) -> set[str]:
        return {*map(digest_of, self.key), *map(str.lower, self.sha256)}

    @property
    def rights(self) -> Rights:
        models = None if self.models is None else frozenset(self.models)
        return Rights(
            self.name, models, self.requests_per_minute, self.tokens_per_minute, self.admin
        )

    @field_validator("*", mode="before")
    @classmethod
    def _refuse_blank(cls, value: Any) -> Any:
        """Else commenting out the last of a key's models would give it all of them."""
        if value is None:
            raise ValueError("give a value, or leave the line out")
        return value

    @model_validator(mode="after")
    def _require_a_key(self) -> Self:
        if not self.digests or EMPTY_DIGEST in self.digests:
            raise ValueError(f"{self.name} needs a key, or the sha256 of one that is not empty")
        return self


class _KeyFile(BaseModel):
    model_config = ConfigDict(extra="forbid")

    # With its last entry taken out, a list in YAML is null. That revokes the entry too.
    keys: Annotated[list[_Entry], BeforeValidator(lambda value: value or [])] = Field(
        max_length=MAX_NAMED_KEYS
    )


def read_key_file(path: Path) -> dict[str, Rights]:
    """The rights of each key, by its digest. No error quotes a key."""
    try:
        entries = _KeyFile.model_validate(read_yaml_file(path, TextLoader)).keys
    except ValidationError as error:
        raise StartupError(": ".join([str(path), *first_problem(error)])) from None
    for name, uses in Counter(entry.name for entry in entries).most_common(1):
        if uses > 1:
            raise StartupError(f"{path}: the name {name} is given twice")
    found: dict[str, Rights] = {}
    for entry in entries:
        for digest in entry.digests:
            if other := found.get(digest):
                raise StartupError(f"{path}: {other.name} and {entry.name} have the same key")
            found[digest] = entry.rights
    return found
