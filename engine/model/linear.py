"""A small dense layer of a head or a projector, whole on one rank."""

import torch
from torch import Tensor

from lockstep.engine.families.heads import LinearSpec
from lockstep.engine.loading.loader import Part, WeightLoader


class Linear:
    def __init__(self, spec: LinearSpec, loader: WeightLoader) -> None:
        self._spec, self._kernels = spec, loader.kernels
        part = Part(spec.stored, spec.outputs)
        self.weights = loader.of_width(spec.inputs).fused([part], spec.has_bias, is_rounded=False)

    def __call__(self, x: Tensor) -> Tensor:
        """The result is float32."""
        kernels, activation = self._kernels, self._spec.activation
        x = x.to(kernels.activation_type)
        out = x.new_empty(len(x), self._spec.outputs, dtype=torch.float32)
        if activation == "tanh":
            kernels.linear(x, self.weights, out)
            kernels.softcap(out, 1.0)
        else:
            kernels.linear(x, self.weights, out, activation)
        return out
