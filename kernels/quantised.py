"""Quantised weights, in the one form that every source makes and every kernel path takes.

A row's inputs are cut into groups, the last padded to full size. A weight is
`(code - zero) * scale`, with its group's zero and scale. An `fp8` code is an E4M3 number, and its
zero is 0.

An FP4 code is an E2M1 number. Its group's scale is one byte: a power of two in `mxfp4`, and E4M3 in
`nvfp4`. A row's scales are those bytes, four to a word, then a float32 that multiplies them all.

`w8a8` and `w4a8` are for inputs that are rounded to bytes too. Their scales are laid out as FP4's,
and are signed integers. What they code is a group after a Hadamard rotation: as `code - 128`, or as
one of sixteen levels, the low halves of the group's bytes coming before the high.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import reduce

import torch
from torch import Tensor
from torch.nn.functional import pad

from lockstep.kernels.layout import Encoding, Scheme

# An integer group's zero, in eighths, replaces the last twelve bits of its float32 scale.
# What is left of the scale holds any float16 or bfloat16 exactly.
ZERO_MASK = 0xFFF
ZERO_STEP = 1 / 8

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
W4A8_LEVELS = torch.tensor([-42.0, -33, -26, -20, -15, -11, -7, -3, 1, 4, 8, 12, 16, 21, 27, 35])


@dataclass(frozen=True)
class Scaling:
    """What turns codes into weights."""

    scheme: Scheme
    inputs: int
    scales: Tensor  # int32, a row for each output; arranged as the codes are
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
    def of_fp4(
        cls, scheme: Scheme, inputs: int, codes: Tensor, scales: Tensor, row_scales: Tensor
    ) -> "Quantised":
        """codes, two to a byte, and scales: uint8. row_scales: `[outputs]` float32."""
        words = pad(scales, (0, -scales.shape[1] % 4)).contiguous().view(torch.int32)
        words = torch.cat([words, row_scales[:, None].view(torch.int32)], dim=1)
        return cls(codes.contiguous(), Scaling(scheme, inputs, words))

    @classmethod
    def joined(cls, parts: Sequence["Quantised"]) -> "Quantised":
        scales = torch.cat([part.scaling.scales for part in parts])
        codes = torch.cat([part.codes for part in parts])
        return cls(codes, replace(parts[0].scaling, scales=scales))

    def widened(self) -> Tensor:
        """`[outputs, inputs]` float32."""
        scaling, size = self.scaling, self.scaling.scheme.group_size
        if scaling.scheme.is_rotated:
            return _unrotated(self.codes, scaling)
        encoding, words = scaling.scheme.encoding, scaling.scales[..., None]
        groups = _values(self.codes, encoding).unflatten(1, (-(-scaling.inputs // size), size))
        if scaling.scheme.is_fp4:
            words = _fp4_scales(scaling)[:, : groups.shape[1], None]
        elif encoding != "fp8":
            groups, words = groups - (words & ZERO_MASK) * ZERO_STEP, words & ~ZERO_MASK
        weights: Tensor = (groups * words.view(torch.float32)).flatten(1)[:, : scaling.inputs]
        return weights if scaling.order is None else weights[:, scaling.order.argsort()]


def representable(scales: Tensor) -> Tensor:
    """The nearest float32 scales that leave room for a zero."""
    bits = scales.float().view(torch.int32)
    return ((bits + ZERO_MASK // 2) & ~ZERO_MASK).view(torch.float32)


def _values(codes: Tensor, encoding: Encoding) -> Tensor:
    if encoding in ("int8", "fp8"):
        return (codes.view(torch.float8_e4m3fn) if encoding == "fp8" else codes).float()
    nibbles = torch.stack([codes & 15, codes >> 4], dim=2).flatten(1)
    if encoding == "int4":
        return nibbles.float()
    return torch.cat([E2M1, -E2M1]).to(codes.device)[nibbles.int()]


def _fp4_scales(scaling: Scaling) -> Tensor:
    kind = torch.float8_e8m0fnu if scaling.scheme.encoding == "mxfp4" else torch.float8_e4m3fn
    of_groups, of_rows = scaling.scales[:, :-1].contiguous(), scaling.scales[:, -1:]
    return of_groups.view(kind).float() * of_rows.view(torch.float32)


def _unrotated(codes: Tensor, scaling: Scaling) -> Tensor:
    if scaling.scheme.encoding == "w8a8":
        values = codes.unflatten(1, (-1, 32)) - 128.0
    else:
        pairs = codes.unflatten(1, (-1, 16))
        values = W4A8_LEVELS[torch.cat([pairs & 15, pairs >> 4], dim=2).int()]
    hadamard = reduce(torch.kron, [torch.tensor([[1.0, 1], [1, -1]])] * 5)
    integers = values @ hadamard.view(2, 4, 4, 32).transpose(1, 2).reshape(32, 32)  # as stored
    steps = scaling.scales[:, :-1].contiguous().view(torch.int8)[:, : values.shape[1]]
    scales = steps * scaling.scales[:, -1:].view(torch.float32)
    weights: Tensor = integers * scales[..., None]
    return weights.flatten(1)[:, : scaling.inputs]
