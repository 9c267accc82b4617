"""Config keys that several families share, in their old spellings and in their new."""

from collections.abc import Sequence
from typing import Annotated, Any, ClassVar, Literal, TypeVar

from pydantic import BeforeValidator, PositiveFloat, PositiveInt, model_validator

from lockstep.engine.families.family import Family
from lockstep.engine.families.rope import Rope, Share
from lockstep.kernels.layout import Activation

_Entry = TypeVar("_Entry")
_OLD_LAYER_TYPES = {"attention": "full_attention", "mamba": "linear_attention"}
_INFINITIES = (float("inf"), {"__float__": "Infinity"})  # the second is transformers' spelling

GELUS: dict[str, Activation] = {
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
}
Gelu = Literal["gelu", "gelu_new", "gelu_fast", "gelu_pytorch_tanh"]
LayerType = Literal["full_attention", "sliding_attention"]
OR_OLD_LAYER_TYPE = BeforeValidator(lambda name: _OLD_LAYER_TYPES.get(str(name), name))
HybridLayerType = Annotated[Literal["full_attention", "linear_attention"], OR_OLD_LAYER_TYPE]


def _require_no_limit(limit: Any) -> None:
    if limit is not None and limit not in ([0, infinity] for infinity in _INFINITIES):
        raise ValueError("only the default, from 0 to infinity, is supported")


UnlimitedStep = Annotated[None, BeforeValidator(_require_no_limit)]


def for_layer(
    entries: Sequence[_Entry], layer: int, layers: int, key: str = "layer_types"
) -> _Entry:
    if len(entries) != layers:
        raise ValueError(f"{key} must have an entry for each layer")
    return entries[layer]


class RopeKeys(Family):
    """One rope for all layers."""

    honours_partial_rope: ClassVar[bool] = False
    honours_query_scaling: ClassVar[bool] = False

    max_position_embeddings: PositiveInt = 2048
    original_max_position_embeddings: PositiveInt | None = None
    rope_theta: PositiveFloat = 10_000.0
    rope_scaling: Rope | None = None
    rope_parameters: Rope | None = None
    partial_rotary_factor: Share | None = None

    @property
    def rope(self) -> Rope:
        """The rope. Scaling that is added to a config by hand keeps the theta that was there."""
        keys = {"rope_theta": self.rope_theta, "partial_rotary_factor": self.partial_rotary_factor}
        stated = [
            rope.model_dump(exclude_unset=True)
            for rope in (self.rope_parameters, self.rope_scaling)
            if rope and rope.model_fields_set
        ]
        for each in stated:
            keys |= {key: each[key] for key in keys.keys() & each.keys()}
        return self._completed(next(reversed(stated), {}) | keys)

    @property
    def context_length(self) -> int:
        """The default context. YaRN is added to lengthen it, often with no other change."""
        stretched = self.rope.stretched_length if self.rope.rope_type == "yarn" else 0
        return max(self.max_position_embeddings, stretched)

    def _completed(self, keys: dict[str, Any]) -> Rope:
        if self.original_max_position_embeddings:
            keys["original_max_position_embeddings"] = self.original_max_position_embeddings
        rope = Rope(**keys).for_trained_length(self.max_position_embeddings)
        is_partial = rope.partial_rotary_factor != 1 and rope.rope_type != "proportional"
        if is_partial and not self.honours_partial_rope:
            raise ValueError("partial_rotary_factor: this model type rotates whole heads")
        if rope.llama_4_scaling_beta and not self.honours_query_scaling:
            raise ValueError("llama_4_scaling_beta: this model type does not scale its queries")
        return rope


class LayerRopeKeys(RopeKeys):
    """A rope for full layers, which alone are scaled, and another for sliding ones."""

    sliding_rope_parameters: Rope | None = None

    @model_validator(mode="before")
    @classmethod
    def _split_by_layer_type(cls, config: Any) -> Any:
        ropes = config.get("rope_parameters")
        if not (isinstance(ropes, dict) and ropes.keys() & {"full_attention", "sliding_attention"}):
            return config
        full, sliding = ropes.get("full_attention"), ropes.get("sliding_attention")
        return config | {"rope_parameters": full, "sliding_rope_parameters": sliding}

    def sliding_rope(self, theta: float) -> Rope:
        stated = self.sliding_rope_parameters or Rope()
        return self._completed({"rope_theta": theta} | stated.model_dump(exclude_unset=True))
