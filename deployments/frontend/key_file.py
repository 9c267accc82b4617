"""The file of named API keys, and what each may do."""

import re
from collections import Counter
from pathlib import Path
from typing import Annotated, Any, Self
from unicodedata import normalize

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    Field,
    ValidationError,
    field_validator,
    model_validator,
)

from lockstep.deployments.frontend.keys import (
    EMPTY_DIGEST,
    KEY_PATTERN,
    KEY_RULE,
    Rights,
    digest_of,
)
from lockstep.deployments.yaml_files import TextLoader, read_yaml_file
from lockstep.engine.errors import StartupError, invalid_file

MAX_NAMED_KEYS = 1024

_QUOTED_BY_YAML = re.compile(r"""['"]\S{4,}['"]""")
_PLACEHOLDER = re.compile(r"\$\{.*\}|\$[A-Z_]+|\{\{.*\}\}|<.*>")


def _matching(pattern: str, rule: str) -> BeforeValidator:
    def check(value: Any) -> Any:
        if isinstance(value, str) and not re.fullmatch(pattern, value):
            raise ValueError(rule)
        return value

    return BeforeValidator(check)


def _filled_in(key: str) -> str:
    if _PLACEHOLDER.fullmatch(key):
        raise ValueError("this is a placeholder, and nothing in the file is substituted")
    return key


_one_or_more = BeforeValidator(lambda value: [value] if isinstance(value, str) else value)
_Name = Annotated[
    str,
    _matching(r"[\w@+.-]([\w@+. -]{0,62}[\w@+.-])?", "use up to 64 letters, digits and _ @ + . -"),
    BeforeValidator(lambda name: normalize("NFC", name) if isinstance(name, str) else name),
]
_Key = Annotated[str, _matching(KEY_PATTERN, KEY_RULE), AfterValidator(_filled_in)]
_Digest = Annotated[str, _matching("[0-9a-fA-F]{64}", "a digest is 64 hexadecimal digits")]
_Model = Annotated[str, _matching("[^,*]+", "list models as [a, b], or leave the line out for all")]
_Rate = Annotated[int, Field(ge=1, le=10**12), _matching(r"[\d_]+", "write it in digits alone")]


class _Section(BaseModel):
    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown(cls, fields: Any) -> Any:
        """An unknown field is not named: it may be a key in the wrong place."""
        if isinstance(fields, dict) and fields.keys() - cls.model_fields.keys():
            raise ValueError(f"it has a field other than {', '.join(cls.model_fields)}")
        return fields


class _Entry(_Section):
    """One holder. Several keys under one name are for rotation."""

    name: _Name
    key: Annotated[list[_Key], _one_or_more] = []
    sha256: Annotated[list[_Digest], _one_or_more] = []
    models: Annotated[list[_Model] | None, _one_or_more] = None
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


class _KeyFile(_Section):
    # With its last entry taken out, a list in YAML is null. That revokes the entry too.
    keys: Annotated[list[_Entry], BeforeValidator(lambda value: value or [])] = Field(
        [], max_length=MAX_NAMED_KEYS
    )


def read_key_file(path: Path) -> dict[str, Rights]:
    """The rights of each key, by its digest. No error quotes a key."""
    try:
        entries = _KeyFile.model_validate(read_yaml_file(path, TextLoader, may_be_empty=True)).keys
    except ValidationError as error:
        raise invalid_file(path, error) from None
    except StartupError as error:
        raise StartupError(_QUOTED_BY_YAML.sub("(is a key not in quotes?)", str(error))) from None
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
