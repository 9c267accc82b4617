"""What the checks run on, and how large they are. Tests shrink them to fit Triton's interpreter."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from lockstep.cli.bench.gpu.shapes import SHAPES, Shape
from lockstep.engine.config import EngineConfig

Checks = Iterator[tuple[str, Callable[[], Any]]]
"""A stage's checks by name. One fails by raising, and what it returns goes into the report."""


@dataclass(frozen=True)
class Sizes:
    engine: EngineConfig = field(
        default_factory=lambda: EngineConfig(
            model="unset",
            device="cuda",
            dtype="bfloat16",
            load_format="dummy",
            step_timeout=60,
            prompt_lookup=False,
        )
    )
    vocabulary: int = 128_256
    experts: int = 512
    tokens: int = 1500  # in a long prompt
    reply_tokens: int = 64
    crowds: tuple[int, ...] = (20, 240)  # of other requests
    model: Shape = field(default_factory=lambda: SHAPES["1b"] | {"num_hidden_layers": 4})

    soak_shape: tuple[int, int] = (6144, 4096)  # the 8B shape's QKV
    soak_rows: tuple[int, ...] = (1, 64, 256, 4096)
    soak_repeats: int = 200

    benchmark: dict[str, Any] = field(default_factory=dict)  # changes to its own settings


def require(condition: object, problem: str) -> None:
    """An `assert` that `python -O` keeps."""
    if not condition:
        raise AssertionError(problem)
