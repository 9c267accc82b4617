"""What one model asks of a cluster."""

from dataclasses import dataclass
from typing import Literal

from lockstep.engine.config import EngineConfig

Spanning = Literal["auto", "allow", "never"]


@dataclass(frozen=True)
class Groups:
    config: EngineConfig
    fewest: int
    most: int
    span_nodes: Spanning
