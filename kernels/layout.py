"""The shapes that the kernels share with code that must not import PyTorch."""

from dataclasses import dataclass
from typing import Literal

BLOCK_TOKENS = 16
SCALE_BYTES = 4  # of a group of quantised weights, or of a head in an 8-bit cache
CONV_TAPS = 4  # of the convolution before linear attention

# `swigluoai` is gpt-oss's gate: `(clamp(up) + 1) * g * sigmoid(1.702 g)`, where `g = min(gate, 7)`.
Activation = Literal["none", "silu", "gelu", "gelu_tanh", "relu2", "sigmoid", "swigluoai"]

Encoding = Literal["int4", "int8", "fp8", "mxfp4", "nvfp4", "w8a8", "w4a8"]
GROUP_SIZES = (32, 64, 128)


@dataclass(frozen=True)
class Scheme:
    """How a matrix is quantised: each `group_size` inputs of an output share a scale."""

    encoding: Encoding
    group_size: int

    @property
    def bits(self) -> int:
        return 8 if self.encoding in ("int8", "fp8", "w8a8") else 4

    @property
    def is_fp4(self) -> bool:
        return self.encoding in ("mxfp4", "nvfp4")

    @property
    def is_rotated(self) -> bool:
        return self.encoding in ("w8a8", "w4a8")

    def scale_words(self, inputs: int) -> int:
        groups = -(-inputs // self.group_size)
        return -(-groups // SCALE_BYTES) + 1 if self.is_fp4 or self.is_rotated else groups

    def code_bytes(self, inputs: int) -> int:
        return (inputs + -inputs % self.group_size) * self.bits // 8

    def row_bytes(self, inputs: int) -> int:
        return self.code_bytes(inputs) + self.scale_words(inputs) * SCALE_BYTES


MXFP4, NVFP4 = Scheme("mxfp4", 32), Scheme("nvfp4", 16)
W8A8, W4A8 = Scheme("w8a8", 32), Scheme("w4a8", 32)  # only the C++ kernels make these


def blocks_for(tokens: int) -> int:
    return -(-tokens // BLOCK_TOKENS)


@dataclass(frozen=True)
class Heads:
    """The attention heads on one rank, which may start or end partway through a group.

    Query head `h` reads KV head `(h + group_offset) // group_size`.
    """

    queries: int
    key_values: int
    size: int
    group_size: int
    group_offset: int = 0
    window: int | None = None  # a query sees this many keys, its own included
    scale: float | None = None  # of the scores; None is `size ** -0.5`
    softcap: float | None = None  # a score `s` becomes `softcap * tanh(s / softcap)`

    @property
    def qkv_width(self) -> int:
        return (self.queries + 2 * self.key_values) * self.size


@dataclass(frozen=True)
class RecurrentHeads:
    """The linear-attention heads on one rank. Each value head has a state `[key_size, value_size]`.

    Value head `h` reads the query and key of head `(h + group_offset) // group_size`.
    """

    keys: int
    values: int
    key_size: int
    value_size: int
    group_size: int
    group_offset: int = 0

    @property
    def qkv_width(self) -> int:
        return 2 * self.keys * self.key_size + self.values * self.value_size

    @property
    def state_width(self) -> int:
        return self.values * self.key_size * self.value_size
