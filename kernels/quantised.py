"""Quantised weights, in the one form that every source makes and every kernel path takes.

A row's inputs are cut into groups, the last padded to full size. A weight is
`(code - zero) * scale`, with its group's zero and scale. An `fp8` code is an E4M3 number, and its
zero is 0.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn.functional import pad

from lockstep.kernels.layout import Encoding, Scheme

# An integer group's zero, in eighths, replaces the last twelve bits of its float32 scale.
# What is left of the scale holds any float16 or bfloat16 exactly.
ZERO_MASK = 0xFFF
ZERO_STEP = 1 / 8


@dataclass(frozen=True)
class Scaling:
    """What turns codes into weights."""

    scheme: Scheme
    inputs: int
    scales: Tensor  # int32, one for each output and group; arranged as the codes are
    order: Tensor | None = None  # [inputs] int32: the input that each column of codes multiplies

    def is_like(self, other: "Scaling") -> bool:
        """Whether the two matrices can be fused."""
        if self.order is None or other.order is None:
            return self.scheme == other.scheme and self.order is other.order
        return self.scheme == other.scheme and torch.equal(self.order, other.order)


@dataclass(frozen=True)
class Quantised:
    """A quantised matrix, before any back end has packed it."""

    codes: Tensor  # [outputs, bytes] uint8. Of two 4-bit codes, the low one comes first
    scaling: Scaling

    def __len__(self) -> int:
        return len(self.codes)

    @classmethod
    def of(
        cls,
        scheme: Scheme,
        codes: Tensor,
        scales: Tensor,
        zeros: Tensor | None = None,
        order: Tensor | None = None,
    ) -> "Quantised":
        """codes: `[outputs, inputs]` uint8, one to a byte. scales, zeros: `[outputs, groups]`."""
        inputs = codes.shape[1]
        codes = pad(codes, (0, -inputs % scheme.group_size))
        if scheme.encoding == "int4":
            codes = codes[:, 0::2] | codes[:, 1::2] << 4
        words = scales.float().view(torch.int32)
        if zeros is not None:
            words = representable(scales).view(torch.int32) | (zeros / ZERO_STEP).int()
        return cls(codes.contiguous(), Scaling(scheme, inputs, words.contiguous(), order))

    @classmethod
    def joined(cls, parts: Sequence["Quantised"]) -> "Quantised":
        scales = torch.cat([part.scaling.scales for part in parts])
        codes = torch.cat([part.codes for part in parts])
        return cls(codes, replace(parts[0].scaling, scales=scales))

    def widened(self) -> Tensor:
        """`[outputs, inputs]` float32."""
        scaling = self.scaling
        encoding, words = scaling.scheme.encoding, scaling.scales[..., None]
        groups = _values(self.codes, encoding).unflatten(1, (-1, scaling.scheme.group_size))
        if encoding != "fp8":
            groups, words = groups - (words & ZERO_MASK) * ZERO_STEP, words & ~ZERO_MASK
        weights: Tensor = (groups * words.view(torch.float32)).flatten(1)[:, : scaling.inputs]
        return weights if scaling.order is None else weights[:, scaling.order.argsort()]


def representable(scales: Tensor) -> Tensor:
    """The nearest float32 scales that leave room for a zero."""
    bits = scales.float().view(torch.int32)
    return ((bits + ZERO_MASK // 2) & ~ZERO_MASK).view(torch.float32)


def _values(codes: Tensor, encoding: Encoding) -> Tensor:
    if encoding == "int4":
        return torch.stack([codes & 15, codes >> 4], dim=2).flatten(1).float()
    return (codes.view(torch.float8_e4m3fn) if encoding == "fp8" else codes).float()
