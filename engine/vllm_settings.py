"""vLLM's spellings of settings and their values. Each is translated, dropped or refused."""

import logging
from typing import Any

from lockstep.engine.errors import StartupError

logger = logging.getLogger(__name__)

SAME_VALUES: dict[str, dict[str, str | None]] = {
    "dtype": {"half": "float16", "float": "float32"},
    "generation_config": {"vllm": "none"},
    "quantization": {
        "awq_marlin": "awq",
        "gptq_marlin": "gptq",
        "fbgemm_fp8": "fp8",
        "compressed-tensors": "auto",
        "modelopt": "auto",
        "modelopt_fp4": "nvfp4",
    },
    "kv_cache_dtype": {"fp8_e4m3": "fp8"},
    "reasoning_parser": dict.fromkeys(
        [
            "deepseek_r1",
            "deepseek_v3",
            "deepseek_v4",
            "glm45",
            "kimi_k2",
            "minimax_m2",
            "nemotron_v3",
            "olmo3",
        ],
        "qwen3",
    ),
    "tool_call_parser": {
        "qwen3_xml": "qwen3_coder",
        "llama4_json": "llama3_json",
        "llama4_pythonic": "pythonic",
        "granite4": "hermes",
    },
    "max_model_len": {"-1": None, "auto": None},
}

# None of these can change a reply.
IDLE_SWITCHES = (
    *("trust_remote_code", "enable_auto_tool_choice", "enable_chunked_prefill", "async_scheduling"),
    "disable_custom_all_reduce",
    *("disable_log_stats", "disable_log_requests", "enable_log_requests", "enable_log_outputs"),
    *("disable_uvicorn_access_log", "enable_prompt_tokens_details", "enable_request_id_headers"),
    *("enable_server_load_tracking", "enable_tokenizer_info_endpoint", "disable_fastapi_docs"),
    *("use_tqdm_on_load", "disable_cascade_attn", "disable_hybrid_kv_cache_manager"),
    "fully_sharded_loras",
)
_IDLE_VALUES = (
    *("distributed_executor_backend", "compilation_config", "attention_backend", "block_size"),
    *("swap_space", "uvicorn_log_level", "max_log_len", "seed"),
    *("max_cudagraph_capture_size", "max_seq_len_to_capture", "long_prefill_token_threshold"),
    *("mm_encoder_tp_mode", "mm_processor_cache_type", "mm_processor_cache_gb", "api_server_count"),
    *("scheduling_policy", "stream_interval", "prefix_caching_hash_algo", "max_logprobs"),
    "max_cpu_loras",
)
# Other values ask for what Lockstep does not do.
_ONLY_VALUES = {
    "kv_offloading_backend": ("native",),
    "task": ("auto", "generate", "embed", "embedding", "score"),
    "convert": ("auto", "none", "embed"),
    "lora_dtype": ("auto",),
    "tokenizer_mode": ("auto", "hf"),
    "config_format": ("auto", "hf"),
    "chat_template_content_format": ("auto",),
    "cpu_offload_gb": ("0",),
}
_TRANSLATED = (
    *("data_parallel_size", "speculative_config", "limit_mm_per_prompt"),
    "weight_transfer_config",
)
VLLM_NAMES = (*IDLE_SWITCHES, *_IDLE_VALUES, *_ONLY_VALUES, *_TRANSLATED)

_RUNNERS = {"generate": "generate", **dict.fromkeys(["embed", "embedding", "score"], "pooling")}
_LOOKUP_TUNING = ("prompt_lookup_max", "prompt_lookup_min")  # which change no reply


def translated(settings: dict[str, Any]) -> dict[str, Any]:
    """One model's settings, in Lockstep's names alone."""
    ours = {name: value for name, value in settings.items() if name not in VLLM_NAMES}
    for name, supported in _ONLY_VALUES.items():
        if name in settings and str(settings[name]).lower().removesuffix(".0") not in supported:
            raise StartupError(f"{name}: only {' or '.join(supported)} is supported")
    if idle := [name for name in settings if name in IDLE_SWITCHES + _IDLE_VALUES]:
        logger.warning("In Lockstep, these have no effect: %s", ", ".join(idle))

    meant = _speculation(settings["speculative_config"]) if "speculative_config" in settings else {}
    if "data_parallel_size" in settings:
        meant["replicas"] = settings["data_parallel_size"]
    if "limit_mm_per_prompt" in settings:
        meant |= _image_limit(settings["limit_mm_per_prompt"])
    if "weight_transfer_config" in settings:
        if settings["weight_transfer_config"] not in ({}, {"backend": "nccl"}):
            raise StartupError('weight_transfer_config: only {"backend": "nccl"} is supported')
        ours = {"enable_weight_updates": True} | ours
    if isinstance(listed := ours.get("lora_modules"), list | str):
        ours["lora_modules"] = _adapters([listed] if isinstance(listed, str) else listed)
    if runner := _RUNNERS.get(str(settings.get("task") or settings.get("convert")).lower()):
        ours["runner"] = runner if ours.get("runner", "auto") == "auto" else ours["runner"]
    if isinstance(names := ours.get("served_model_name"), list) and names:
        ours["served_model_name"], *aliases = names
        meant |= {"model_aliases": aliases} if aliases else {}
    if twice := sorted(meant.keys() & ours.keys()):
        raise StartupError(f"{twice[0]} is also set in vLLM's spelling: give only one")
    return ours | meant


def _adapters(listed: list[Any]) -> dict[Any, Any]:
    """Each is `NAME=PATH`, or a mapping with a name and a path, or from names to paths."""
    adapters: dict[Any, Any] = {}
    for each in listed:
        match each:
            case {"name": str(name), "path": path}:
                pairs = [(name, path)]
            case dict():
                pairs = list(each.items())
            case str() if "=" in each:
                pairs = [each.partition("=")[::2]]
            case _:
                raise StartupError(f"lora_modules: expected NAME=PATH, not {str(each)[:200]}")
        for name, path in pairs:
            if adapters.setdefault(name, path) != path:
                raise StartupError(f"lora_modules: the name {name} is given twice")
    return adapters


def _image_limit(limits: Any) -> dict[str, Any]:
    """No other kind of media is taken, whatever its limit."""
    if not isinstance(limits, dict):
        raise StartupError('limit_mm_per_prompt must be JSON, such as {"image": 4}')
    count = limits.get("image")
    count = count.get("count") if isinstance(count, dict) else count
    if count is None:
        return {}
    return {"language_model_only": True} if str(count) == "0" else {"max_images": count}


def _speculation(config: Any) -> dict[str, Any]:
    if not isinstance(config, dict):
        raise StartupError('speculative_config must be JSON, such as {"method": "ngram"}')
    rest = {key: value for key, value in config.items() if key not in _LOOKUP_TUNING}
    method, model = str(rest.pop("method", "draft_model")), rest.pop("model", None)
    meant = {key: rest.pop(key) for key in ["num_speculative_tokens"] if key in rest}
    if rest:
        raise StartupError(f"speculative_config: {next(iter(rest))} is not supported")
    if "ngram" in (method, model):
        return meant | {"prompt_lookup": True}
    if method.endswith("mtp"):
        return meant | {"mtp": True}
    if method in ("eagle3", "draft_model") and model:
        return meant | {"draft_model": model}
    raise StartupError(
        "speculative_config: the method must be ngram, mtp or, with a model, eagle3 or draft_model"
    )
