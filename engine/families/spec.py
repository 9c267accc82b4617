"""A model as data: all that the decoder needs to know about an architecture."""

from dataclasses import dataclass

from lockstep.engine.families.rope import Rope
from lockstep.engine.families.stored import Layout
from lockstep.kernels.layout import Activation


@dataclass(frozen=True, kw_only=True)
class ModelSpec:
    """The defaults are Llama's."""

    layout: Layout
    vocabulary_size: int
    hidden_size: int
    mlp_size: int
    layers: int
    query_heads: int
    key_value_heads: int
    head_size: int
    context_length: int  # what is served by default
    norm_epsilon: float
    ties_embedding: bool = False

    rope: Rope
    rotated_share: float = 1.0  # of each head's channels
    has_alibi: bool = False
    window: int | None = None
    has_qkv_bias: bool = False
    has_output_bias: bool = False

    activation: Activation = "silu"
    experts: int = 0
    experts_per_token: int = 1
    is_parallel: bool = False  # attention and the MLP both read the layer's input

    has_layer_norm: bool = False  # in place of RMSNorm
    gain_offset: float = 0.0  # added to every stored gain
    embedding_scale: float = 1.0
    normalises_output_head: bool = False

    def __post_init__(self) -> None:
        if self.query_heads % self.key_value_heads:
            raise ValueError("num_key_value_heads must divide num_attention_heads")
        if self.head_size == 0 or self.head_size * self.rotated_share % 2 or self.head_size % 2:
            raise ValueError(f"rope cannot pair the channels of a head of size {self.head_size}")
        if self.experts and self.experts_per_token > self.experts:
            raise ValueError("num_experts_per_tok exceeds the number of experts")

    @property
    def longest_context(self) -> int:
        """What may be asked for.

        A config with linear scaling may give the length before it or after it, and does not say
        which. Only the operator can know that the longer one is safe.
        """
        return max(self.context_length, self.rope.stretched_length)

    @property
    def filter_widths(self) -> tuple[int, ...]:
        """The inputs of Yuan's two convolutions. A cache block keeps two rows of each."""
        return (self.hidden_size, self.hidden_size // 2) if self.layout.filter else ()
