"""Functions of single elements: activations and the softcap."""

import triton
import triton.language as tl

_SWIGLU_LIMIT = tl.constexpr(7.0)


@triton.jit
def activate(x: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    if ACTIVATION == "silu":
        x = x * tl.sigmoid(x)
    elif ACTIVATION == "gelu":
        x = 0.5 * x * (1 + tl.erf(x * 0.7071067811865476))
    elif ACTIVATION == "gelu_tanh":
        x = x * tl.sigmoid(1.5957691216057308 * (x + 0.044715 * x * x * x))
    elif ACTIVATION == "relu2":
        x = tl.where(x < 0, 0.0, x * x)
    elif ACTIVATION == "sigmoid":
        x = tl.sigmoid(x)
    elif ACTIVATION == "swigluoai":
        x = tl.where(x > _SWIGLU_LIMIT, _SWIGLU_LIMIT, x)
        x = x * tl.sigmoid(1.702 * x)
    return x


@triton.jit
def gated(gate: tl.tensor, up: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    if ACTIVATION == "swigluoai":
        up = tl.clamp(up, -_SWIGLU_LIMIT, _SWIGLU_LIMIT, tl.PropagateNan.ALL) + 1
    return activate(gate, ACTIVATION) * up


@triton.jit
def softcapped(x: tl.tensor, CAP: tl.constexpr) -> tl.tensor:
    """`CAP * tanh(x / CAP)`"""
    return (2 * CAP) * tl.sigmoid(x * (2 / CAP)) - CAP
