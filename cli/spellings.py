"""Rewrites the other ways in which vLLM's users spell a command line."""

import re

_SAME_VALUES: dict[str, dict[str, str | None]] = {
    "dtype": {"half": "float16", "float": "float32"},
    "generation_config": {"vllm": "none"},
    "max_model_len": {"-1": None, "auto": None},
}
_COUNTS = ("max_model_len", "max_num_batched_tokens", "kv_cache_tokens")
_MULTIPLES = {"k": 1000, "K": 1024, "m": 1000**2, "M": 1024**2}


def with_hyphens(argument: str) -> str:
    """`--max_model_len=1` means `--max-model-len=1`."""
    flag, equals, value = argument.partition("=")
    return flag.replace("_", "-") + equals + value if flag.startswith("--") else argument


def plain_value(name: str, value: str) -> str | None:
    """None stands for the default."""
    if name in _COUNTS and (scaled := re.fullmatch(r"(\d{1,9})([kKmM])", value)):
        return str(int(scaled[1]) * _MULTIPLES[scaled[2]])
    return _SAME_VALUES.get(name, {}).get(value.lower(), value)
