"""Each model's `RuntimeState`, in the head's store. Of two changes at once, neither is lost.

Every generation has a key of its own, which only one writer can create.
"""

from collections.abc import Callable
from dataclasses import replace
from hashlib import blake2b

from msgspec import json

from lockstep.cluster.ray_internals import RayStorage, kv_create, kv_delete, kv_get
from lockstep.engine.runtime_state import RuntimeState

_KEPT_GENERATIONS = 8  # so that a slow writer finds its key taken


def model_key(model: str) -> str:
    return blake2b(model.encode(), digest_size=8).hexdigest()


def read_state(model: str, known: RuntimeState | None = None) -> RuntimeState:
    """The latest. If that is the `known` one, it is not read again."""
    while keys := RayStorage().keys(_prefix(model)):
        if known and max(keys) == _key(model, known.generation):
            return known
        if stored := kv_get(max(keys)):
            return json.decode(stored, type=RuntimeState)
    return RuntimeState()


def change_state(
    model: str, base: str, change: Callable[[RuntimeState], RuntimeState]
) -> RuntimeState:
    while True:
        before = read_state(model).of_base(base)
        after = replace(change(before), generation=before.generation + 1)
        if kv_create(_key(model, after.generation), json.encode(after)):
            kv_delete(_key(model, after.generation - _KEPT_GENERATIONS))
            return after


def clear_state(model: str) -> None:
    RayStorage().delete_all(_prefix(model))


def _prefix(model: str) -> str:
    return f"runtime-state/{model_key(model)}/"


def _key(model: str, generation: int) -> str:
    return f"{_prefix(model)}{generation:012}"
