"""Rotary position embedding: its settings, and the table of rotations that they give."""

import math
from typing import Annotated, Any, Literal, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    NonNegativeFloat,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

Share = Annotated[float, Field(gt=0, le=1)]

_TABLE_ROWS_AT_ONCE = 4096


class Rope(BaseModel):
    """Rope's settings, spelled as in transformers' `rope_parameters`.

    Dynamic scaling changes nothing within the trained length, which is all that is served:
    past it, old keys would depend on the current length, and no cache could stay exact. For the
    same reason, LongRoPE takes its short or its long factors once, by the context that is served.
    """

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    rope_type: Literal[
        "default", "dynamic", "linear", "llama3", "yarn", "longrope", "proportional"
    ] = "default"
    rope_theta: PositiveFloat = 10_000.0
    factor: PositiveFloat = 1.0
    low_freq_factor: PositiveFloat = 1.0
    high_freq_factor: PositiveFloat = 4.0
    beta_fast: PositiveFloat = 32.0
    beta_slow: PositiveFloat = 1.0
    truncate: bool = True  # whether YaRN's ramp begins and ends on whole pairs
    attention_factor: PositiveFloat | None = None
    mscale: NonNegativeFloat = 0.0
    mscale_all_dim: NonNegativeFloat = 0.0
    original_max_position_embeddings: PositiveInt | None = None
    partial_rotary_factor: Share = 1.0
    short_factor: tuple[PositiveFloat, ...] = ()
    long_factor: tuple[PositiveFloat, ...] = ()
    llama_4_scaling_beta: NonNegativeFloat = 0.0

    # Which pairs follow which of an image's coordinates. For text, those are all the position.
    mrope_section: tuple[int, ...] = ()
    mrope_interleaved: bool = False
    max_position_embeddings: int | None = None  # a copy of the config's own

    # Keys of YaRN's first implementation, which transformers accepts and does not read.
    attn_factor: float = 1.0
    extrapolation_factor: Literal[1] = 1
    finetuned: bool = False

    @model_validator(mode="before")
    @classmethod
    def _accept_other_spellings(cls, settings: Any) -> Any:
        """A null stands for the default, and `type` for `rope_type`."""
        if isinstance(settings, dict):
            settings = {key: value for key, value in settings.items() if value is not None}
            if "type" in settings:
                settings.setdefault("rope_type", settings.pop("type"))
        return settings

    @model_validator(mode="after")
    def _check_scaling(self) -> Self:
        if self.rope_type in ("linear", "llama3") and "factor" not in self.model_fields_set:
            raise ValueError(f"{self.rope_type} scaling needs a factor")
        if self.rope_type == "longrope" and not 0 < len(self.short_factor) == len(self.long_factor):
            raise ValueError("longrope needs a short_factor and a long_factor, of one length")
        if self.high_freq_factor < self.low_freq_factor:
            raise ValueError("high_freq_factor must not be below low_freq_factor")
        return self

    def for_trained_length(self, length: int) -> Self:
        """Fills in what a config may leave to its `max_position_embeddings`."""
        original = self.original_max_position_embeddings or length
        factor = self.factor if "factor" in self.model_fields_set else length / original
        return self.model_copy(
            update={"original_max_position_embeddings": original, "factor": factor}
        )

    @property
    def stretched_length(self) -> int:
        """How far linear scaling or YaRN stretches the original context. Otherwise 0."""
        original = self.original_max_position_embeddings or 0
        return int(self.factor * original) if self.rope_type in ("linear", "yarn") else 0

    def rotations(
        self, head_size: int, positions: int, rotated: int | None = None
    ) -> NDArray[np.float32]:
        """`[positions, head_size]`: cosines, then sines. Pairs past `rotated` channels stay put.

        Angles are float32, as in training.
        """
        rotated = head_size if rotated is None else rotated
        frequencies = np.zeros(head_size // 2, dtype=np.float32)
        frequencies[: rotated // 2] = self._frequencies(rotated, positions)
        magnitudes = np.tile(
            np.where(np.arange(head_size // 2) < rotated // 2, self._magnitude, 1), 2
        )
        table = np.empty((positions, head_size), dtype=np.float32)
        for start in range(0, positions, _TABLE_ROWS_AT_ONCE):
            rows = table[start : start + _TABLE_ROWS_AT_ONCE]
            places = np.arange(start, start + len(rows), dtype=np.float32)
            angles = np.outer(places, frequencies).astype(np.float64)
            rows[:] = np.concatenate([np.cos(angles), np.sin(angles)], axis=1) * magnitudes
        return table

    def query_scales(self, positions: int) -> NDArray[np.float32]:
        """Llama 4's factor for each position's queries."""
        laps = np.arange(positions) // (self.original_max_position_embeddings or positions)
        return (1 + self.llama_4_scaling_beta * np.log1p(laps)).astype(np.float32)

    def yarn_sharpening(self, mscale: float) -> float:
        return 1 + 0.1 * math.log(max(self.factor, 1)) * mscale

    @property
    def _magnitude(self) -> float:
        """YaRN and LongRoPE sharpen attention as they lengthen the context."""
        if self.rope_type not in ("yarn", "longrope"):
            return 1.0
        if self.attention_factor:
            return self.attention_factor
        if self.rope_type == "longrope":
            original = max(self.original_max_position_embeddings or 0, 2)
            return math.sqrt(1 + math.log(max(self.factor, 1), original))
        if self.mscale and self.mscale_all_dim:
            return self.yarn_sharpening(self.mscale) / self.yarn_sharpening(self.mscale_all_dim)
        return self.yarn_sharpening(1)

    def _frequencies(self, channels: int, positions: int) -> NDArray[np.floating]:
        exponents = np.arange(0, channels, 2, dtype=np.float32) / channels
        frequencies = 1 / (self.rope_theta ** exponents.astype(np.float64)).astype(np.float32)
        if self.rope_type in ("default", "dynamic"):
            return frequencies
        if self.rope_type == "proportional":
            is_turning = np.arange(channels // 2) < int(self.partial_rotary_factor * channels // 2)
            return np.where(is_turning, frequencies / self.factor, 0)
        if self.rope_type == "longrope":
            is_long = positions > (self.original_max_position_embeddings or 0)
            factors = self.long_factor if is_long else self.short_factor
            return frequencies / np.array(factors, dtype=np.float32)
        kept = self._unscaled_share(frequencies)
        return frequencies * (kept + (1 - kept) / self.factor)

    def _unscaled_share(self, frequencies: NDArray[np.floating]) -> NDArray[np.floating]:
        """Pairs that turn many times within the original context keep their speed."""
        if self.rope_type == "linear":
            return np.zeros_like(frequencies)
        first_turns = (self.original_max_position_embeddings or 1) / (2 * math.pi)
        if self.rope_type == "llama3":
            band = max(self.high_freq_factor - self.low_freq_factor, 1e-9)
            return np.clip((first_turns * frequencies - self.low_freq_factor) / band, 0, 1)
        pairs = len(frequencies)
        fast, slow = (
            pairs * math.log(first_turns / turns, self.rope_theta)
            for turns in (self.beta_fast, self.beta_slow)
        )
        if self.truncate:
            fast, slow = math.floor(fast), math.ceil(slow)
        fast, slow = max(fast, 0), min(slow, 2 * pairs - 1)
        ramp = (np.arange(pairs) - fast) / (slow - fast or 1e-3)
        share: NDArray[np.floating] = 1 - ramp.clip(0, 1)
        return share


class AxialRope(Rope):
    """A vision tower's rope: half of the pairs follow a patch's row, and half its column."""

    def _frequencies(self, channels: int, positions: int) -> NDArray[np.floating]:
        return np.tile(super()._frequencies(channels // 2, positions), 2)
