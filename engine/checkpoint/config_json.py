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

_OF_EITHER_LEVEL = ("quantization_config", "compression_config", "_name_or_path")
_READ_ELSEWHERE = ("architectures", "eos_token_id", "model_type", "text_config", *_OF_EITHER_LEVEL)


def is_wrapper(config: dict[str, Any]) -> bool:
    return str(config.get("model_type")).lower() in WRAPPERS


def read_decoder_config(path: Path, overrides: Overrides) -> dict[str, Any]:
    """An override replaces a key's whole value. One for `text_config` replaces keys inside it."""
    flat = {key: value for key, value in overrides.items() if key != "text_config"}
    config = read_json(path)
    if is_wrapper(config | flat):
        config = _unwrapped(config | flat, path)
        flat.pop("model_type", None)
    changes = flat | _text_config(overrides, "--hf-overrides")
    return _without_other_spellings(config, changes) | changes


def require_effect(overrides: Overrides, path: Path, family: Family) -> None:
    """Refuses an override that is a slip, or that another key outranks."""
    stated = read_json(path) | read_decoder_config(path, {})
    config, known = read_decoder_config(path, overrides), {*_READ_ELSEWHERE, *stated}
    for name, field in type(family).model_fields.items():
        alias = field.validation_alias
        known |= set(
            map(str, alias.choices if isinstance(alias, AliasChoices) else [alias or name])
        )
    for key, value in {**overrides, **_text_config(overrides, "--hf-overrides")}.items():
        if key not in known:
            nearest = "".join(f"; did you mean {it}?" for it in get_close_matches(key, known, 1))
            raise StartupError(f"--hf-overrides: this model has no key {key[:80]}{nearest}")
        was = stated.get(key, _default(family, key))
        if key in _READ_ELSEWHERE or value == was:
            continue
        without = read_decoder_config(path, _without(overrides, key))
        if _meaning(type(family), without) == _meaning(type(family), config):
            raise StartupError(
                f"--hf-overrides: {key} would change nothing: other keys of {path} decide"
            )


def _without(overrides: Overrides, key: str) -> Overrides:
    others = ((name, value) for name, value in overrides.items() if name != key)
    return {name: _without(it or {}, key) if name == "text_config" else it for name, it in others}


def _default(family: Family, key: str) -> Any:
    field = type(family).model_fields.get(key)
    return field.default if field else None


def _meaning(family: type[Family], config: dict[str, Any]) -> str | None:
    try:
        parsed = family.model_validate(config)
        return repr((parsed.spec(), parsed.mtp_spec()))
    except ValueError:
        return None


def _unwrapped(outer: dict[str, Any], path: Path) -> dict[str, Any]:
    text = {"model_type": WRAPPERS[outer["model_type"].lower()]} | _text_config(outer, str(path))
    text |= {key: outer[key] for key in _OF_EITHER_LEVEL if outer.get(key)}
    text["eos_token_id"] = [*_listed(outer, "eos_token_id"), *_listed(text, "eos_token_id")]
    if "tie_word_embeddings" in outer:
        is_tied = text.get("tie_word_embeddings") or outer["tie_word_embeddings"]
        text["tie_word_embeddings"] = is_tied
    return text


def _without_other_spellings(config: dict[str, Any], changes: Overrides) -> dict[str, Any]:
    """Leaves out what the file says of rope in other places, which would outrank `changes`."""
    config = config | ({"rope_scaling": None} if "rope_parameters" in changes else {})
    for key in ("rope_parameters", "rope_scaling"):
        if isinstance(rope := config.get(key), dict):
            config[key] = {name: it for name, it in rope.items() if name not in changes}
    return config


def _text_config(config: Overrides, source: str) -> dict[str, Any]:
    if not isinstance(text := config.get("text_config") or {}, dict):
        raise StartupError(f"{source}: text_config must be an object")
    return text


def _listed(config: dict[str, Any], key: str) -> list[Any]:
    value = config.get(key)
    return value if isinstance(value, list) else [] if value is None else [value]
