"""Rotary position embedding: its settings, and the table of rotations that they give."""

import math
from typing import Any, Literal, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, ConfigDict, PositiveFloat, PositiveInt, model_validator


class Rope(BaseModel):
    """Spelled as in transformers' `rope_parameters`.

    Dynamic scaling changes nothing within the trained length, which is all that is served:
    past it, old keys would depend on the current length, and no cache could stay exact.
    """

    model_config = ConfigDict(frozen=True, extra="forbid")

    rope_type: Literal["default", "dynamic", "linear", "llama3"] = "default"
    rope_theta: PositiveFloat = 10_000.0
    factor: PositiveFloat = 1.0
    low_freq_factor: PositiveFloat = 1.0
    high_freq_factor: PositiveFloat = 4.0
    original_max_position_embeddings: PositiveInt = 8192

    @model_validator(mode="before")
    @classmethod
    def _accept_old_spelling(cls, settings: Any) -> Any:
        if isinstance(settings, dict) and "type" in settings:
            settings = dict(settings)
            settings.setdefault("rope_type", settings.pop("type"))
        return settings

    @model_validator(mode="after")
    def _check_band(self) -> Self:
        if self.high_freq_factor <= self.low_freq_factor:
            raise ValueError("high_freq_factor must exceed low_freq_factor")
        return self

    def rotations(self, head_size: int, positions: int) -> NDArray[np.float32]:
        """`[positions, head_size]`: cosines, then sines. Angles are float32, as in training."""
        frequencies = self._frequencies(head_size).astype(np.float32)
        angles = np.outer(np.arange(positions, dtype=np.float32), frequencies).astype(np.float64)
        return np.concatenate([np.cos(angles), np.sin(angles)], axis=1, dtype=np.float32)

    def _frequencies(self, head_size: int) -> NDArray[np.floating]:
        exponents = np.arange(0, head_size, 2, dtype=np.float32) / head_size
        frequencies = 1 / (self.rope_theta ** exponents.astype(np.float64)).astype(np.float32)
        if self.rope_type == "linear":
            return frequencies / self.factor
        if self.rope_type == "llama3":
            turns = self.original_max_position_embeddings * frequencies / (2 * math.pi)
            band = self.high_freq_factor - self.low_freq_factor
            kept = np.clip((turns - self.low_freq_factor) / band, 0, 1)
            return frequencies * (kept + (1 - kept) / self.factor)
        return frequencies
