"""Makes Triton's interpreter sum a `dot` as tensor cores do: 16 terms at a time, in order.

NumPy's own order depends on the shape of the tile, which would hide whether the kernels keep
theirs. This is a `sitecustomize` so that follower ranks, which are processes, get it too.
"""

import numpy as np
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle


def create_dot(self, left, right, sums, *_):
    result, a, b = sums.data, left.data.astype(np.float64), right.data.astype(np.float64)
    for k in range(0, a.shape[1], 16):
        result = (result + a[:, k : k + 16] @ b[k : k + 16]).astype(np.float32)
    return TensorHandle(result, sums.dtype.scalar)


InterpreterBuilder.create_dot = create_dot
