"""Rewrites the other ways in which people, and vLLM's users above all, spell a setting."""

import re
from contextlib import suppress
from typing import Any

from pydantic_core import from_json

from lockstep.deployments.config import GatewayConfig, ModelConfig
from lockstep.engine.vllm_settings import SAME_VALUES

_FIELDS = GatewayConfig.model_fields | ModelConfig.model_fields
_CHOICES = {name for name, field in _FIELDS.items() if "Literal" in repr(field.annotation)}
_PARSED = (
    "hf_overrides",
    "mm_processor_kwargs",
    "limit_mm_per_prompt",
    "default_chat_template_kwargs",
    "speculative_config",
    "weight_transfer_config",
    "lora_modules",
    "override_generation_config",
    "version",
)
_LISTS = ("allowed_hosts", "allowed_origins", "model_aliases", "allowed_media_domains")
_COUNTS = ("max_model_len", "max_num_batched_tokens", "kv_cache_tokens")
_MULTIPLES = {"k": 1000, "K": 1024, "m": 1000**2, "M": 1024**2}


def with_hyphens(argument: str) -> str:
    """`--max_model_len=1` means `--max-model-len=1`."""
    flag, equals, value = argument.partition("=")
    return flag.replace("_", "-") + equals + value if flag.startswith("--") else argument


def plain_setting(name: str, value: str) -> Any:
    """A value as the schema spells it, or None for the default. A bad one is left as it is."""
    if name in _COUNTS and (scaled := re.fullmatch(r"(\d{1,9})([kKmM])", value)):
        return str(int(scaled[1]) * _MULTIPLES[scaled[2]])
    if name in _LISTS:
        with suppress(ValueError):
            if isinstance(listed := from_json(value), list):
                return listed
        return value.replace(",", " ").split() or [value]
    if name in _PARSED:
        with suppress(ValueError):
            return from_json(value)
    plain = value.lower() if name in _CHOICES else value
    return SAME_VALUES.get(name, {}).get(value.lower(), plain)
