"""Lockstep: exact, tensor-parallel LLM serving on Ray, with `LLM` and `pipeline()` for scripts."""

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
    from lockstep.llm import LLM, LoRARequest
    from lockstep.outputs import CompletionOutput, RequestOutput
    from lockstep.pipelines import Pipeline, pipeline
    from lockstep.responses import Response
    from lockstep.sampling_params import PoolingParams, SamplingParams
    from lockstep.weight_sender import WeightSender

__all__ = [
    "LLM",
    "ChatTemplateConfig",
    "CompletionOutput",
    "GenerationConfig",
    "LoRARequest",
    "LockstepError",
    "Pipeline",
    "PoolingParams",
    "PytorchEngineConfig",
    "RequestOutput",
    "Response",
    "SamplingParams",
    "TurbomindEngineConfig",
    "WeightSender",
    "pipeline",
]

_HOMES = {
    "LLM": "llm",
    "LoRARequest": "llm",
    "WeightSender": "weight_sender",
    "SamplingParams": "sampling_params",
    "PoolingParams": "sampling_params",
    "CompletionOutput": "outputs",
    "RequestOutput": "outputs",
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
