"""What a family provides."""

from abc import abstractmethod
from pathlib import Path

from pydantic import BaseModel, ConfigDict

from lockstep.engine.model.spec import ModelSpec
from lockstep.engine.text.conventions import Conventions


class Family(BaseModel):
    """Its fields are the config's keys that change the mathematics. A literal is all that works."""

    model_config = ConfigDict(allow_inf_nan=False)

    @abstractmethod
    def spec(self) -> ModelSpec: ...

    def conventions(self, folder: Path) -> Conventions:
        return Conventions()
