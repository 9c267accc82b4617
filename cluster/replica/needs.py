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
