"""Runs an operation's PyTorch reference, exactly, on a back end that has no kernel for it."""

import inspect
from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar, cast

import numpy as np

Operation = TypeVar("Operation", bound=Callable[..., None])


class NotCapturableError(Exception):
    """A reference was called during a capture. It may read values, so a replay would be wrong."""


def fallback(*row_wise: str) -> Callable[[Operation], Operation]:
    """Marks a method of `Kernels` as a reference, and names its tensors that have a row per token.

    PyTorch picks summation orders and vector paths by shape and alignment. So the method is called
    on a fresh copy of one vector at a time: a row of `[tokens, width]`, or a head of
    `[tokens, heads, size]`. The first name gives that shape, and the copies are written back in
    the order named. A method that names none must be batch-invariant as it stands.
    """

    def decorate(reference: Operation) -> Operation:
        signature = inspect.signature(reference)

        @wraps(reference)
        def run(kernels: Any, *positional: Any, **named: Any) -> None:
            if kernels.is_capturing:
                raise NotCapturableError(reference.__name__)
            if not (row_wise and kernels.is_batch_invariant):
                return reference(kernels, *positional, **named)
            given = signature.bind(kernels, *positional, **named).arguments
            tensors = {name: given[name] for name in row_wise if given.get(name) is not None}
            for index in np.ndindex(tensors[row_wise[0]].shape[:-1]):
                where = tuple(slice(at, at + 1) for at in index)
                views = {name: each[where[: each.dim()]] for name, each in tensors.items()}
                copies = {name: view.clone() for name, view in views.items()}
                reference(**given | copies)
                for name, view in views.items():
                    view.copy_(copies[name])
            return None

        return cast(Operation, run)

    return decorate
