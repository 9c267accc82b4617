"""Everything that a checkpoint says about itself, short of its weights."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from lockstep.engine.checkpoint.files import read_json, read_optional_json
from lockstep.engine.errors import StartupError, first_problem
from lockstep.engine.model.llama import LlamaConfig
from lockstep.engine.model.spec import ModelSpec
from lockstep.engine.request import SamplingParams
from lockstep.engine.text.tokenizer import Tokenizer

_TOKEN_IDS: TypeAdapter[list[int]] = TypeAdapter(list[int])
_SAMPLING_KEYS = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    spec: ModelSpec
    tokenizer: Tokenizer
    end_tokens: frozenset[int]

    @classmethod
    def open(cls, folder: Path) -> "Checkpoint":
        spec = read_spec(folder)
        tokenizer = Tokenizer.load(folder)
        named = [
            *_end_tokens_in(folder / "config.json"),
            *_end_tokens_in(folder / "generation_config.json"),
            *tokenizer.end_tokens,
        ]
        ends = frozenset(token for token in named if 0 <= token < spec.vocabulary_size)
        return cls(folder, spec, tokenizer, ends)

    def sampling_defaults(self) -> dict[str, Any]:
        """The publisher's suggestions, which apply only if the operator asks for them."""
        path = self.folder / "generation_config.json"
        config = read_optional_json(path)
        defaults = {key: config[key] for key in _SAMPLING_KEYS if config.get(key) is not None}
        if config.get("do_sample") is False:
            defaults["temperature"] = 0.0
        try:
            return SamplingParams(**defaults).model_dump(exclude_unset=True)
        except ValidationError as error:
            raise StartupError("{}: {}: {}".format(path, *first_problem(error))) from error


def read_spec(folder: Path) -> ModelSpec:
    path = folder / "config.json"
    config = read_json(path)
    if (family := config.get("model_type")) != "llama":
        raise StartupError(f"{path}: model_type is {family!r}, and only 'llama' is supported")
    try:
        return LlamaConfig.model_validate(config).spec()
    except ValidationError as error:
        raise StartupError(": ".join(filter(None, [str(path), *first_problem(error)]))) from error


def _end_tokens_in(path: Path) -> list[int]:
    named = read_optional_json(path).get("eos_token_id")
    try:
        return _TOKEN_IDS.validate_python([named] if isinstance(named, int) else named or [])
    except ValidationError as error:
        raise StartupError(f"{path}: eos_token_id must be an id or a list of ids") from error
