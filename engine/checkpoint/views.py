"""Views a checkpoint's tensors as a spec expects them: renamed, transposed and unstacked.

Nothing is read or copied here.
"""

import re
from collections.abc import Callable
from dataclasses import replace
from operator import attrgetter, itemgetter

from torch import Tensor

from lockstep.engine.checkpoint.tensors import Pieces
from lockstep.engine.families.stored import TensorLayout

_STACK = re.compile(r"(.+\.experts)\.(gate_up|up|down)_proj(|_bias|_blocks|_scales)")
_KINDS = {"": "weight", "_bias": "bias", "_blocks": "weight_packed", "_scales": "weight_scale"}


def viewed(tensors: dict[str, Pieces], layout: TensorLayout) -> dict[str, Pieces]:
    views: dict[str, Pieces] = {}
    for stored_name, pieces in tensors.items():
        if pieces.is_viewed:
            views[stored_name] = pieces
            continue
        if (name := renamed(stored_name, layout)) is None:
            continue
        pieces = replace(pieces, stored_name=stored_name)
        if layout.transposed and re.search(layout.transposed, name):
            pieces = _through(pieces, attrgetter("mT"), least_dimensions=2)
        if stack := _STACK.fullmatch(name):
            views |= _unstacked(pieces, stack[1], stack[2], stack[3], layout.interleaves_gates)
        else:
            views[name] = pieces
    return views


def renamed(name: str, layout: TensorLayout) -> str | None:
    for pattern, replacement in layout.renames:
        if replacement is not None:
            name = re.sub(pattern, replacement, name)
        elif re.search(pattern, name):
            return None
    return name


def _unstacked(
    stack: Pieces, module: str, projection: str, suffix: str, is_interleaved: bool
) -> dict[str, Pieces]:
    experts, height, *_ = *stack.map()[0].shape, 0, 0
    if suffix == "_blocks":  # [experts, outputs, groups, bytes]
        stack = _through(stack, lambda tensor: tensor.flatten(2), least_dimensions=3)
    rows = projections(projection, height, is_interleaved)
    return {
        f"{module}.{expert}.{name}_proj.{_KINDS[suffix]}": _through(
            stack, itemgetter((expert, some)), 2
        )
        for expert in range(experts)
        for name, some in rows.items()
    }


def projections(projection: str, height: int, is_interleaved: bool) -> dict[str, slice]:
    """Which rows of a stacked expert's matrix belong to each of its projections."""
    if projection != "gate_up":
        return {projection: slice(None)}
    if is_interleaved:
        return {"gate": slice(0, None, 2), "up": slice(1, None, 2)}
    return {"gate": slice(height // 2), "up": slice(height // 2, None)}


def _through(pieces: Pieces, view: Callable[[Tensor], Tensor], least_dimensions: int) -> Pieces:
    """A tensor with too few dimensions stays as it is, to be refused for its shape."""

    def map_viewed() -> list[Tensor]:
        return [view(each) if each.dim() >= least_dimensions else each for each in pieces.map()]

    return replace(pieces, map=map_viewed)
