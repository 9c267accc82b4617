"""What an operator decides about a server."""

from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ConfigDict, Field

from lockstep.engine.config import EngineConfig


class ModelConfig(EngineConfig):
    served_model_name: str | None = Field(
        None, min_length=1, description="the name that clients ask for (default: as given)"
    )
    replicas: int = Field(1, ge=1, le=1024, description="copies of the model")
    chat_template: Path | None = Field(
        None, description="a Jinja file to use in place of the checkpoint's chat template"
    )
    generation_config: Literal["none", "auto"] = Field(
        "none",
        description="auto takes sampling defaults from the checkpoint's generation_config.json",
    )

    @property
    def name(self) -> str:
        return self.served_model_name or self.model


class HttpConfig(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    host: str = Field("127.0.0.1", min_length=1, description="the address to listen on")
    port: int = Field(8000, ge=1, le=65535, description="the port to listen on")

    @property
    def url(self) -> str:
        return (
            f"http://[{self.host}]:{self.port}"
            if ":" in self.host
            else f"http://{self.host}:{self.port}"
        )
