"""What a checkpoint format provides. Only reading tensors may import PyTorch."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, TypeVar

from pydantic import ValidationError

from lockstep.engine.checkpoint.quantisation import Quantisation
from lockstep.engine.errors import StartupError, invalid_file
from lockstep.engine.families.family import Family
from lockstep.engine.files import read_optional_json

if TYPE_CHECKING:
    from lockstep.engine.checkpoint.tensors import Pieces

_Family = TypeVar("_Family", bound=Family)


@dataclass(frozen=True)
class Format(ABC):
    """One way of storing a model in a folder."""

    name: ClassVar[str]
    folder: Path

    @abstractmethod
    def family(self, tokenizer: str | None) -> Family: ...

    @abstractmethod
    def weight_files(self) -> list[Path]:
        """The files that hold the weights. Refuses one that is missing, or is only a pointer."""

    @abstractmethod
    def tensors(self) -> "dict[str, Pieces]": ...

    def tower_tensors(self) -> "dict[str, Pieces]":
        return {}

    def quantisation(self) -> Quantisation | None:
        return None

    def settings(self) -> dict[str, Any]:
        """The decoder's config.json, if there is one."""
        return read_optional_json(self.folder / "config.json")

    @property
    def tokenizer_folders(self) -> list[Path]:
        return [self.folder]


def parse(family: type[_Family], config: dict[str, Any], path: Path) -> _Family:
    try:
        parsed = family.model_validate(config)
        parsed.spec()
    except ValidationError as error:
        raise invalid_file(path, error) from error
    except ValueError as error:
        raise StartupError(f"{path}: {error}") from error
    return parsed
