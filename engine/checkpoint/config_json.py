"""Reads config.json as the decoder's: out of its multimodal wrapper, and with any overrides."""

from collections.abc import Mapping
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from pydantic import AliasChoices

from lockstep.engine.errors import StartupError
from lockstep.engine.families.family import Family
from lockstep.engine.families.registry import WRAPPERS
from lockstep.engine.files import read_json

Overrides = Mapping[str, Any]

_READ_ELSEWHERE = ("architectures", "eos_token_id", "quantization_config", "text_config")
_OF_EITHER_LEVEL = ("quantization_config", "compression_config", "_name_or_path")


def is_wrapper(config: dict[str, Any]) -> bool:
    return str(config.get("model_type")).lower() in WRAPPERS


def read_decoder_config(path: Path, overrides: Overrides) -> dict[str, Any]:
    """An override replaces a key's whole value. One for `text_config` replaces keys inside it."""
    flat = {key: value for key, value in overrides.items() if key != "text_config"}
    outer = read_json(path) | flat
    if not is_wrapper(outer):
        return outer | _text_config(overrides, "--hf-overrides")
    text = {"model_type": WRAPPERS[outer["model_type"].lower()]} | _text_config(outer, str(path))
    text |= {key: outer[key] for key in _OF_EITHER_LEVEL if outer.get(key)}
    text["eos_token_id"] = [*_listed(outer, "eos_token_id"), *_listed(text, "eos_token_id")]
    if "tie_word_embeddings" in outer:
        text["tie_word_embeddings"] = (
            text.get("tie_word_embeddings") or outer["tie_word_embeddings"]
        )
    flat.pop("model_type", None)
    return text | flat | _text_config(overrides, "--hf-overrides")


def require_known(overrides: Overrides, path: Path, family: type[Family]) -> None:
    """A key that is neither in the file nor read by the family would change nothing."""
    known = {*_READ_ELSEWHERE, *read_json(path), *read_decoder_config(path, {})}
    for name, field in family.model_fields.items():
        alias = field.validation_alias
        known |= set(
            map(str, alias.choices if isinstance(alias, AliasChoices) else [alias or name])
        )
    for key in [*overrides, *_text_config(overrides, "--hf-overrides")]:
        if key not in known:
            nearest = "".join(f"; did you mean {it}?" for it in get_close_matches(key, known, 1))
            raise StartupError(f"--hf-overrides: this model has no key {key[:80]}{nearest}")


def _text_config(config: Overrides, source: str) -> dict[str, Any]:
    if not isinstance(text := config.get("text_config") or {}, dict):
        raise StartupError(f"{source}: text_config must be an object")
    return text


def _listed(config: dict[str, Any], key: str) -> list[Any]:
    value = config.get(key)
    return value if isinstance(value, list) else [] if value is None else [value]
