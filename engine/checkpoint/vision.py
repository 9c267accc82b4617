"""Finds whether a model takes images, from its wrapper's config and its processor's."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from lockstep.engine.errors import StartupError, first_problem
from lockstep.engine.families.registry import TOWERS
from lockstep.engine.families.spec import ModelSpec
from lockstep.engine.files import read_optional_json
from lockstep.engine.text.tokenizer import Tokenizer

TEXT_ONLY = "--language-model-only serves it without images"

_OF_THE_TOWER = {"patch_size", "merge_size", "tile_size"}


def with_vision(
    spec: ModelSpec, folder: Path, tokenizer: Tokenizer, changes: dict[str, Any]
) -> ModelSpec:
    """`spec` with its tower, if it has one. `changes` replace keys of its processor's config."""
    config = read_optional_json(folder / "config.json")
    tower = TOWERS.get(str(config.get("model_type")).lower())
    stored = read_optional_json(folder / "processor_config.json").get("image_processor")
    stored = stored or read_optional_json(folder / "preprocessor_config.json")
    if not (tower and config.get("vision_config") and stored):
        if changes:
            raise StartupError("--mm-processor-kwargs: this model takes no images")
        return spec
    if "size" in changes:  # the older spelling would outrank it
        stored = stored | {"min_pixels": None, "max_pixels": None}
    preprocessing = {key: value for key, value in (stored | changes).items() if value is not None}
    try:
        vision = tower.model_validate(config).spec(spec, preprocessing)
    except ValueError as error:
        parts = first_problem(error) if isinstance(error, ValidationError) else [str(error)]
        cause = ": ".join(filter(None, parts))
        raise StartupError(f"{folder}, for images: {cause}; {TEXT_ONLY}") from error
    processor = vision.processor
    if unknown := sorted(changes.keys() - (type(processor).model_fields.keys() - _OF_THE_TOWER)):
        raise StartupError(f"--mm-processor-kwargs: {unknown[0][:80]} is not supported")
    for token in {processor.placeholder, processor.image_token} - tokenizer.control_tokens.keys():
        raise StartupError(f"the tokenizer lacks the special token {token}; {TEXT_ONLY}")
    return replace(spec, vision=vision)
