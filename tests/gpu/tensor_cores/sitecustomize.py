"""Makes Triton's interpreter sum a `dot` as tensor cores do: 16 terms at a time, in order.

NumPy's own order depends on the shape of the tile, which would hide whether the kernels keep
theirs. This is a `sitecustomize` so that follower ranks, which are processes, get it too.
"""

from types import SimpleNamespace

import numpy as np
from triton.runtime import interpreter


def create_dot(self, left, right, sums, *_):
    result, a, b = sums.data, left.data.astype(np.float64), right.data.astype(np.float64)
    for k in range(0, a.shape[1], 16):
        result = (result + a[:, k : k + 16] @ b[k : k + 16]).astype(np.float32)
    return interpreter.TensorHandle(result, sums.dtype.scalar)


def patch_language_once(function, patch=interpreter._patch_lang, modules=set()):  # noqa: B006
    """The interpreter patches `triton.language` anew for every call, which is most of its time."""
    if function.__module__ not in modules:
        modules.add(function.__module__)
        patch(function)
    return SimpleNamespace(restore=lambda: None)


interpreter.InterpreterBuilder.create_dot = create_dot
interpreter._patch_lang = patch_language_once
