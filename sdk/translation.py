"""From `pipeline()`'s configs to the engine's, with errors in the caller's own spelling."""

import logging
from dataclasses import fields
from typing import Any, get_args

from pydantic import ValidationError

from lockstep.configs import GenerationConfig, PytorchEngineConfig
from lockstep.engine.config import EngineConfig, Quantization
from lockstep.engine.errors import RequestError, StartupError, first_problem
from lockstep.engine.request import SamplingParams
from lockstep.engine.text.structured import ResponseFormat

logger = logging.getLogger(__name__)

_ENGINE_NAMES = {
    "tensor_parallel_size": "tp",
    "dtype": "dtype",
    "device": "device_type",
    "max_model_len": "session_len",
    "max_num_seqs": "max_batch_size",
    "max_num_batched_tokens": "max_prefill_token_num",
    "kv_cache_share": "cache_max_entry_count",
    "enforce_eager": "eager_mode",
    "enable_prefix_caching": "enable_prefix_caching",
    "prompt_lookup": "prompt_lookup",
    "draft_model": "draft_model",
    "mtp": "mtp",
    "num_speculative_tokens": "num_speculative_tokens",
    "hf_overrides": "hf_overrides",
}
_MODEL_FORMATS: dict[str | None, str] = {None: "auto", "hf": "auto", "llama": "auto"} | {
    name: name for name in get_args(Quantization)
}
_QUANT_POLICIES = {0: "auto", 8: "int8"}
_ONLY_VALUES: dict[str, list[Any]] = {
    "dp": [1],
    "adapters": [None, {}],
    "model_format": list(_MODEL_FORMATS),
    "quant_policy": list(_QUANT_POLICIES),
}
_WITHOUT_EFFECT = ("model_name", "eviction_type", "prefill_interval", "num_cpu_blocks")

_SAMPLING_DEFAULTS = {"temperature": 0.8, "top_k": 50, "top_p": 1.0, "min_p": 0.0}
_GREEDY = {"temperature": 0.0, "top_k": 0, "top_p": 1.0, "min_p": 0.0}
_SAME_NAMES = (
    "repetition_penalty",
    "ignore_eos",
    "stop_token_ids",
    "bad_words",
    "bad_token_ids",
    "skip_special_tokens",
    "include_stop_str_in_output",
    "logprobs",
    "length_penalty",
)
_GENERATION_NAMES = {
    "max_tokens": "max_new_tokens",
    "min_tokens": "min_new_tokens",
    "seed": "random_seed",
    "stop": "stop_words",
    "beam_width": "num_beams",
    **{name: name for name in (*_SAMPLING_DEFAULTS, *_SAME_NAMES)},
}


def engine_config(theirs: PytorchEngineConfig, model: str, tokenizer: str | None) -> EngineConfig:
    if stray := _strays(theirs):
        raise StartupError(f"{type(theirs).__name__} has no setting {stray}")
    for name, supported in _ONLY_VALUES.items():
        if getattr(theirs, name) not in supported:
            raise StartupError(f"{name}={getattr(theirs, name)!r} is not supported")
    for name in _WITHOUT_EFFECT:
        if getattr(theirs, name) != getattr(PytorchEngineConfig, name):
            logger.warning("%s has no effect in Lockstep", name)
    settings = _given(theirs, _ENGINE_NAMES)
    settings["quantization"] = _MODEL_FORMATS[theirs.model_format]
    settings["kv_cache_dtype"] = _QUANT_POLICIES[theirs.quant_policy]
    if theirs.num_gpu_blocks:
        settings["kv_cache_tokens"] = theirs.num_gpu_blocks * theirs.block_size
    try:
        return EngineConfig(model=model, tokenizer=tokenizer, **settings)
    except ValidationError as error:
        name, problem = first_problem(error)
        raise StartupError(f"{_ENGINE_NAMES.get(name, 'num_gpu_blocks')}: {problem}") from error


def sampling_params(theirs: GenerationConfig) -> SamplingParams:
    if not isinstance(theirs, GenerationConfig):
        raise RequestError(
            f"gen_config must be a GenerationConfig, not {type(theirs).__name__}", "gen_config"
        )
    if stray := _strays(theirs):
        raise RequestError(f"GenerationConfig has no setting {stray}", stray)
    if theirs.do_sample not in (None, False, True):
        raise RequestError("do_sample must be True, False or None", "do_sample")
    if theirs.n != 1:
        raise RequestError("n must be 1: repeat the prompt for more replies", "n")
    settings = _given(theirs, _GENERATION_NAMES)
    samples = (
        bool(settings.keys() & _SAMPLING_DEFAULTS) if theirs.do_sample is None else theirs.do_sample
    )
    settings["grammar"] = _grammar(theirs.response_format)
    try:
        params = SamplingParams(**_SAMPLING_DEFAULTS | settings)
    except ValidationError as error:
        path, problem = first_problem(error)
        name = _GENERATION_NAMES[path.partition("[")[0]]
        raise RequestError(f"{name}: {problem}", name) from error
    if samples and params.beam_width > 1:
        raise RequestError(
            "num_beams: beam search does not sample, so leave out do_sample, "
            + ", ".join(_SAMPLING_DEFAULTS),
            "num_beams",
        )
    return params if samples else params.model_copy(update=_GREEDY)


def in_their_spelling(error: RequestError) -> RequestError:
    message, names = str(error), _GENERATION_NAMES | {"grammar": "response_format"}
    for ours in ("min_tokens", "max_tokens", "grammar"):
        message = message.replace(ours, names[ours], 1)
    return RequestError(message, names.get(error.field or ""))


def _grammar(response_format: Any) -> str | None:
    try:
        return (
            ResponseFormat.model_validate(response_format).grammar("response_format")
            if response_format
            else None
        )
    except ValidationError as error:
        path, problem = first_problem(error)
        place = f"response_format.{path}".removesuffix(".")
        raise RequestError(f"{place}: {problem}", "response_format") from error
    except (TypeError, ValueError) as error:  # a schema that is not JSON
        raise RequestError(f"response_format: {error}", "response_format") from error


def _given(config: Any, names: dict[str, str]) -> dict[str, Any]:
    values = {ours: getattr(config, theirs) for ours, theirs in names.items()}
    return {name: value for name, value in values.items() if value is not None}


def _strays(config: Any) -> str:
    """The attributes that are not fields: `setattr` takes a misspelt name without a word."""
    return ", ".join(sorted(vars(config).keys() - {field.name for field in fields(config)}))
