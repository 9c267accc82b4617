"""A model as data: all that the decoder needs to know about an architecture."""

from dataclasses import dataclass

from lockstep.engine.model.rope import Rope


@dataclass(frozen=True)
class WeightNames:
    """Tensor names in a checkpoint. `{}` stands for the layer's number."""

    embedding: str
    attention_norm: str
    query: str
    key: str
    value: str
    attention_output: str
    mlp_norm: str
    gate: str
    up: str
    down: str
    final_norm: str
    output_head: str


@dataclass(frozen=True)
class ModelSpec:
    vocabulary_size: int
    hidden_size: int
    mlp_size: int
    layers: int
    query_heads: int
    key_value_heads: int
    head_size: int
    context_length: int
    norm_epsilon: float
    rope: Rope
    ties_embedding: bool
    names: WeightNames
