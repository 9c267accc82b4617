"""What a family provides."""

from abc import abstractmethod
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field

from lockstep.engine.families.heads import LinearSpec, PoolingMode
from lockstep.engine.families.spec import ModelSpec, MTPSpec
from lockstep.engine.families.stored import Stored
from lockstep.engine.text.conventions import Conventions

LayerCount = Annotated[int, Field(gt=0, le=4096)]


class Family(BaseModel):
    """A config, as the keys that change the mathematics. A `Literal` lists all that works."""

    model_config = ConfigDict(allow_inf_nan=False, defer_build=True)  # a process needs one of them

    @classmethod
    def version(cls, config: dict[str, Any], folders: list[Path]) -> "type[Family]":
        """Tells apart families that share a `model_type`, by the model's and tokenizer's files."""
        return cls

    @abstractmethod
    def spec(self) -> ModelSpec: ...

    def mtp_spec(self) -> MTPSpec | None:
        """The checkpoint's own multi-token-prediction head, if it has one."""
        return None

    def classifier(self) -> tuple[PoolingMode, tuple[LinearSpec, ...]]:
        """How its `ForSequenceClassification` form makes one logit."""
        size = self.spec().hidden_size
        return "lasttoken", (LinearSpec(Stored("score"), size, 1, has_bias=False),)

    def conventions(self, folder: Path) -> Conventions:
        return Conventions()
