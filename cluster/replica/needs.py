"""What one model asks of a cluster."""

from dataclasses import dataclass
from typing import Literal

from lockstep.engine.config import EngineConfig

Spanning = Literal["auto", "allow", "never"]


@dataclass(frozen=True)
class Groups:
    """A model's replica groups: their ranks, how many there may be, and how they are placed."""

    config: EngineConfig
    fewest: int
    most: int
    span_nodes: Spanning
    worker_pool: str | None = None


def pool_resource(worker_pool: str) -> str:
    """The Ray resource of a pool's nodes. Each has one for each GPU or CPU that ranks may take."""
    return f"lockstep_pool_{worker_pool}"
