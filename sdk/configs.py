"""The settings of `pipeline()`, spelled as LMDeploy spells them. They are checked when used."""

from dataclasses import dataclass
from typing import Any


@dataclass
class GenerationConfig:
    """How to generate a reply.

    Decoding is greedy unless `do_sample` is true, or is unset and a sampling field is set.
    """

    n: int = 1
    max_new_tokens: int = 512
    do_sample: bool | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    temperature: float | None = None
    repetition_penalty: float = 1.0
    ignore_eos: bool = False
    random_seed: int | None = None
    stop_words: list[str] | None = None
    bad_words: list[str] | None = None
    stop_token_ids: list[int] | None = None
    bad_token_ids: list[int] | None = None
    min_new_tokens: int | None = None
    skip_special_tokens: bool = True
    include_stop_str_in_output: bool = False
    spaces_between_special_tokens: bool = True  # none are added, whatever it says
    logprobs: int | None = None
    response_format: dict[str, Any] | None = None
    num_beams: int = 1
    length_penalty: float = 1.0


@dataclass(kw_only=True)
class PytorchEngineConfig:
    """How to load and run the model."""

    tp: int = 1
    dtype: str = "auto"
    device_type: str = "auto"
    session_len: int | None = None
    max_batch_size: int | None = None
    max_prefill_token_num: int | None = None
    cache_max_entry_count: float | None = None
    num_gpu_blocks: int = 0
    block_size: int = 64  # only the unit of `num_gpu_blocks`
    eager_mode: bool = False
    enable_prefix_caching: bool = True
    download_dir: str | None = None
    revision: str | None = None
    prompt_lookup: bool = True
    draft_model: str | None = None
    mtp: bool | None = None
    num_speculative_tokens: int | None = None
    hf_overrides: dict[str, Any] | None = None
    model_format: str | None = None  # it is detected; "int8", "int4" and "fp8" quantise at load
    quant_policy: int = 0  # 8 keeps the KV cache in int8

    # Lockstep has nothing that these could tune.
    model_name: str = ""
    eviction_type: str = "recompute"
    prefill_interval: int = 16
    num_cpu_blocks: int = 0
    thread_safe: bool = True

    # Only these values are supported.
    dp: int = 1
    adapters: dict[str, str] | None = None


@dataclass(kw_only=True)
class TurbomindEngineConfig(PytorchEngineConfig):
    """LMDeploy's name for its other engine's settings. Here both configure the one engine."""


@dataclass
class ChatTemplateConfig:
    """Which chat format to use, and with what system message."""

    model_name: str | None = None  # a built-in chat format, or "base" for none
    meta_instruction: str | None = None  # the system message of conversations that have none
    capability: str | None = None  # "chat", or "completion" for no chat format
