"""Lockstep: exact, tensor-parallel LLM serving on Ray, and `pipeline()` for use in a script."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from lockstep.configs import (
        ChatTemplateConfig,
        GenerationConfig,
        PytorchEngineConfig,
        TurbomindEngineConfig,
    )
    from lockstep.engine.errors import LockstepError
    from lockstep.pipelines import Pipeline, pipeline
    from lockstep.responses import Response

__all__ = [
    "ChatTemplateConfig",
    "GenerationConfig",
    "LockstepError",
    "Pipeline",
    "PytorchEngineConfig",
    "Response",
    "TurbomindEngineConfig",
    "pipeline",
]

_HOMES = {
    "LockstepError": "engine.errors",
    "Pipeline": "pipelines",
    "pipeline": "pipelines",
    "Response": "responses",
}


def __getattr__(name: str) -> Any:
    """Import a public name on first use: every Lockstep process imports this package."""
    if name not in __all__:
        raise AttributeError(f"module 'lockstep' has no attribute {name!r}")
    return getattr(import_module(f"lockstep.{_HOMES.get(name, 'configs')}"), name)
