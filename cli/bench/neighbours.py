"""Costly requests to run beside a workload, to see what they do to its streams."""

import random
from collections.abc import Callable
from typing import Any


def _slow_grammar() -> dict[str, Any]:
    """Each `e` may be the one that counts, so no state recurs and every mask is found afresh."""
    distance = random.randrange(300, 500)  # nor is the grammar itself remembered
    return {"structured_outputs": {"regex": rf"[\w ]*e[\w ]{{{distance}}}\."}}


def _wide_search() -> dict[str, Any]:
    return {"use_beam_search": True, "n": 16, "ignore_eos": True}


NEIGHBOURS: dict[str, Callable[[], dict[str, Any]]] = {
    "grammar": _slow_grammar,
    "beams": _wide_search,
}


def neighbour_body(name: str, max_tokens: int) -> dict[str, Any]:
    return {"prompt": "Once upon a time", "max_tokens": max_tokens, **NEIGHBOURS[name]()}
