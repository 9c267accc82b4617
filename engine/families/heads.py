"""What follows a model's layers in place of an output head: pooling, and small dense layers."""

from dataclasses import dataclass
from typing import Literal

from lockstep.engine.families.stored import Stored
from lockstep.kernels.layout import Activation

PoolingMode = Literal["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]


@dataclass(frozen=True)
class LinearSpec:
    """`activation(x Wᵀ + b)`, whole on one rank."""

    stored: Stored
    inputs: int
    outputs: int
    activation: Activation | Literal["tanh"] = "none"
    has_bias: bool = True

    @property
    def parameters(self) -> int:
        return (self.inputs + self.has_bias) * self.outputs


@dataclass(frozen=True, kw_only=True)
class PoolingSpec:
    """How a prompt's final states become one vector, and that an embedding or a score."""

    task: Literal["embed", "score"]
    modes: tuple[PoolingMode, ...]  # whose results stand side by side
    head: tuple[LinearSpec, ...] = ()  # for a score: one logit, or those of yes and no
    normalises: bool = False
    dimensions: int | None = None  # to which an embedding is cut by default
    applies_sigmoid: bool = False
    prompt: str = ""  # put before each text, or each query
    lowercases: bool = False
    uses_chat_template: bool = False  # with the role `user`, or `query` and `document`
    adds_generation_prompt: bool = False

    @property
    def reads_every_token(self) -> bool:
        return self.modes not in (("cls",), ("lasttoken",))

    def width(self, hidden_size: int) -> int:
        return self.head[-1].outputs if self.head else len(self.modes) * hidden_size
