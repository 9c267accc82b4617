"""Everything that a checkpoint says about itself, short of its weights."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import TypeAdapter, ValidationError

from lockstep.engine.checkpoint.config_json import Overrides
from lockstep.engine.checkpoint.format import Format
from lockstep.engine.checkpoint.hugging_face import HuggingFace
from lockstep.engine.checkpoint.locate import locate, locate_tokenizer, with_weights
from lockstep.engine.checkpoint.megatron import TRACKER, Megatron
from lockstep.engine.checkpoint.meta import Meta
from lockstep.engine.checkpoint.pooling import with_pooling
from lockstep.engine.checkpoint.quantisation import Quantisation
from lockstep.engine.checkpoint.vision import with_vision
from lockstep.engine.checkpoint.weight_names import META_SHARDS
from lockstep.engine.config import EngineConfig
from lockstep.engine.errors import StartupError, first_problem
from lockstep.engine.families.family import Family
from lockstep.engine.families.spec import ModelSpec
from lockstep.engine.files import read_optional_json
from lockstep.engine.limits import ModelLimits
from lockstep.engine.request import SamplingParams
from lockstep.engine.text.tokenizer import Tokenizer

_UNLISTED_TOKENS = 64  # CodeLlama's tokenizer has 16 that some of its models lack
# A model's vocabulary is padded, but never by more than both of these.
_MOST_PADDING_TOKENS = 1024
_MOST_PADDING_SHARE = 0.1
_TOKEN_IDS: TypeAdapter[list[int]] = TypeAdapter(list[int])
_SAMPLING_KEYS = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")


class ModelOptions(NamedTuple):
    """What an operator decides about how a checkpoint's files are read."""

    overrides: Overrides | None = None
    runner: str = "auto"
    language_model_only: bool = False
    processor_changes: dict[str, Any] | None = None


_AS_STORED = ModelOptions()


@dataclass(frozen=True)
class Checkpoint:
    """A model's folder, and all that can be known of it without its weights."""

    format: Format
    family: Family
    spec: ModelSpec
    quantisation: Quantisation | None
    tokenizer_file: Path
    tokenizer: Tokenizer
    end_tokens: frozenset[int]

    @property
    def folder(self) -> Path:
        return self.format.folder

    @classmethod
    def open(
        cls, folder: Path, tokenizer_name: str | None = None, options: ModelOptions = _AS_STORED
    ) -> "Checkpoint":
        format = detect_format(folder, options.overrides)
        family = format.family(tokenizer_name)
        spec = with_pooling(family.spec(), family, folder, format.settings(), options.runner)
        quantisation = format.quantisation()
        file = locate_tokenizer(tokenizer_name, format.tokenizer_folders)
        tokenizer = Tokenizer.load(file, family.conventions(folder))
        _check_fit(tokenizer, spec, file)
        if not (options.language_model_only or spec.pooling):
            spec = with_vision(spec, folder, tokenizer, options.processor_changes or {})
        named = [
            *_end_tokens_in(format.settings(), folder / "config.json"),
            *_end_tokens_in(read_optional_json(path := folder / "generation_config.json"), path),
            *tokenizer.end_tokens,
        ]
        ends = frozenset(token for token in named if 0 <= token < spec.vocabulary_size)
        return cls(format, family, spec, quantisation, file, tokenizer, ends)

    @classmethod
    def fetch(
        cls,
        model: str,
        revision: str | None = None,
        tokenizer_name: str | None = None,
        *,
        weights: bool = True,
        cache: str | None = None,
        options: ModelOptions = _AS_STORED,
    ) -> "Checkpoint":
        """Opens a folder or a hub name. Weights are downloaded only if all else is in order."""
        folder = locate(model, revision, weights=False, cache=cache)
        checkpoint = cls.open(folder, tokenizer_name, options)
        if weights:
            folder = with_weights(model, folder, cache)
        # The weights may show another layout.
        is_unchanged = detect_format(folder, options.overrides) == checkpoint.format
        return checkpoint if is_unchanged else cls.open(folder, tokenizer_name, options)

    @classmethod
    def of(
        cls, config: EngineConfig, weights: bool = False, cache: str | None = None
    ) -> "Checkpoint":
        name = config.model, config.revision, config.tokenizer
        options = ModelOptions(
            config.hf_overrides,
            config.runner,
            config.language_model_only,
            config.mm_processor_kwargs,
        )
        return cls.fetch(*name, weights=weights, cache=cache, options=options)

    def limits(self, context: int) -> ModelLimits:
        spec = self.spec
        task = spec.pooling.task if spec.pooling else "generate"
        takes = task, spec.vision is not None, spec.unbroken
        return ModelLimits(spec.vocabulary_size, context, self.end_tokens, *takes)

    def sampling_defaults(self) -> dict[str, Any]:
        """The sampling settings that the publisher suggests."""
        path = self.folder / "generation_config.json"
        config = read_optional_json(path)
        defaults = {key: config[key] for key in _SAMPLING_KEYS if config.get(key) is not None}
        if config.get("do_sample") is False:
            defaults["temperature"] = 0.0
        try:
            return SamplingParams(**defaults).model_dump(exclude_unset=True)
        except ValidationError as error:
            key, problem = first_problem(error)
            raise StartupError(
                f"{path}: {key}: {problem} "
                "(--generation-config none ignores this file's sampling settings)"
            ) from error


def detect_format(folder: Path, overrides: Overrides | None = None) -> Format:
    format = _format_of(folder)
    if overrides and not isinstance(format, HuggingFace):
        raise StartupError(
            f"--hf-overrides needs a config.json, and {folder} is in {format.name}'s format"
        )
    return HuggingFace(folder, overrides) if overrides else format


def _format_of(folder: Path) -> Format:
    """A folder's format. One with a config.json and a params.json is judged by its weights."""
    if (folder / TRACKER).exists() or any(folder.glob("mp_rank_*")):
        return Megatron(folder)
    if not (folder / "params.json").exists():
        return HuggingFace(folder)
    # Beside Meta's files, the hub may keep a config.json that describes nothing.
    has_theirs = {"hidden_size", "text_config"} & read_optional_json(
        folder / "config.json"
    ).keys() and (
        not any(folder.glob(META_SHARDS))
        or any(folder.glob("model*.safetensors"))
        or any(folder.glob("pytorch_model*.bin"))
    )
    return HuggingFace(folder) if has_theirs else Meta(folder)


def _check_fit(tokenizer: Tokenizer, spec: ModelSpec, file: Path) -> None:
    """A tokenizer from another model gives nonsense and no error: sizes are the only sign."""
    sizes = f"{file} has {tokenizer.token_count:,} tokens, and the model {spec.vocabulary_size:,}"
    essential = [*tokenizer.vocabulary.prefix, *tokenizer.end_tokens]
    ordinary_count = tokenizer.token_count - len(tokenizer.vocabulary.added) - _UNLISTED_TOKENS
    if max(ordinary_count, *essential, 0) >= spec.vocabulary_size:
        raise StartupError(f"{sizes}: it is another model's tokenizer")
    padding = spec.vocabulary_size - tokenizer.token_count
    if padding > max(_MOST_PADDING_TOKENS, _MOST_PADDING_SHARE * spec.vocabulary_size):
        raise StartupError(
            f"{sizes}: it is truncated, or another model's tokenizer; name the right one with "
            "--tokenizer"
        )


def _end_tokens_in(config: dict[str, Any], path: Path) -> list[int]:
    named = config.get("eos_token_id")
    try:
        return _TOKEN_IDS.validate_python([named] if isinstance(named, int) else named or [])
    except ValidationError as error:
        raise StartupError(f"{path}: eos_token_id must be an id or a list of ids") from error
