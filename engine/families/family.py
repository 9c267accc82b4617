"""What a family provides."""

from abc import abstractmethod
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict, field_validator

from lockstep.engine.model.spec import ModelSpec
from lockstep.engine.text.conventions import Conventions


class Family(BaseModel):
    """Its fields are the config's keys that change the mathematics. A literal is all that works."""

    model_config = ConfigDict(allow_inf_nan=False)

    quantization_config: Any = None

    @field_validator("quantization_config")
    @classmethod
    def _refuse_quantisation(cls, settings: Any) -> None:
        if settings:
            raise ValueError("quantised weights are not supported")

    @abstractmethod
    def spec(self) -> ModelSpec: ...

    def conventions(self, folder: Path) -> Conventions:
        return Conventions()
