"""Quantises a matrix as it is loaded, by rounding each weight to the nearest code.

A row's codes must not depend on which rows its rank holds, so nothing here leaves the order of a
sum to PyTorch: there are only extremes, and arithmetic on single elements.
"""

from dataclasses import replace

import torch
from torch import Tensor
from torch.nn.functional import pad

from lockstep.kernels.layout import Scheme
from lockstep.kernels.quantised import E2M1, ZERO_STEP, Quantised, representable

_LEAST_SCALE = 1e-20
_CPU_BATCH = 2**17  # weights rounded at a time: the temporaries stay in cache
_GPU_BATCH = 2**24


def round_to_nearest(weights: Tensor, scheme: Scheme, device: torch.device) -> Quantised:
    """Rounds `[outputs, inputs]` on `device`, without ever widening all of it."""
    outputs, inputs = weights.shape
    height = max(1, (_CPU_BATCH if device.type == "cpu" else _GPU_BATCH) // inputs)
    blank = _quantise(weights[:0].to(device), scheme)
    codes, scales = (
        tensor.new_empty(outputs, tensor.shape[1]) for tensor in (blank.codes, blank.scaling.scales)
    )
    for start in range(0, outputs, height):
        rows = slice(start, start + height)
        part = _quantise(weights[rows].to(device), scheme)
        codes[rows], scales[rows] = part.codes, part.scaling.scales
    return Quantised(codes, replace(blank.scaling, scales=scales))


def _quantise(weights: Tensor, scheme: Scheme) -> Quantised:
    inputs, size = weights.shape[1], scheme.group_size
    groups = pad(weights.float(), (0, -inputs % size)).unflatten(1, (-(-inputs // size), size))
    low, high = groups.amin(2, keepdim=True).clamp_(max=0), groups.amax(2, keepdim=True).clamp_(0)
    if scheme.is_fp4:
        return _fp4(groups, high.maximum(-low), scheme, inputs)
    if scheme.encoding == "fp8":
        largest = torch.finfo(torch.float8_e4m3fn).max
        scales = (high.maximum(-low) / largest).clamp_(_LEAST_SCALE)
        codes = (groups / scales).to(torch.float8_e4m3fn).view(torch.uint8)
        return Quantised.of(scheme, codes.flatten(1)[:, :inputs], scales[..., 0])

    largest = 2**scheme.bits - 1
    scales = representable(((high - low) / largest).clamp_(_LEAST_SCALE))
    zeros = (-low / scales / ZERO_STEP).round_() * ZERO_STEP
    codes = (groups / scales).add_(zeros).round_().clamp_(0, largest).to(torch.uint8)
    return Quantised.of(scheme, codes.flatten(1)[:, :inputs], scales[..., 0], zeros[..., 0])


def _fp4(groups: Tensor, peaks: Tensor, scheme: Scheme, inputs: int) -> Quantised:
    """For random weights that stand in for a published checkpoint's. Scales are powers of two."""
    scales = (peaks / E2M1[-1]).clamp_(2.0**-9, 2.0**8).log2_().ceil_().exp2_()
    midpoints = ((E2M1[1:] + E2M1[:-1]) / 2).to(groups.device)
    codes = (torch.bucketize(groups.abs() / scales, midpoints) + 8 * (groups < 0)).flatten(1).byte()
    kind = torch.float8_e8m0fnu if scheme.encoding == "mxfp4" else torch.float8_e4m3fn
    packed, stored = codes[:, 0::2] | codes[:, 1::2] << 4, scales[..., 0].to(kind).view(torch.uint8)
    return Quantised.of_fp4(scheme, inputs, packed, stored, groups.new_ones(len(groups)))
