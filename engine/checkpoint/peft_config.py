"""Finds an adapter that PEFT saved, and reads its `adapter_config.json`."""

import math
from pathlib import Path
from typing import Any, Literal

import regex
from pydantic import BaseModel, ConfigDict, FiniteFloat, PositiveInt, ValidationError

from lockstep.engine.checkpoint.hub import Repository
from lockstep.engine.checkpoint.locate import refuse_file
from lockstep.engine.errors import StartupError, invalid_file
from lockstep.engine.files import read_json, require_file

CONFIG_FILE = "adapter_config.json"
WEIGHT_FILES = ("adapter_model.safetensors", "adapter_model.bin")  # best first

_PATTERN_TIMEOUT_S = 0.1
_NUMBER = regex.compile(r"\b\d+\b")
# Any other way of starting changes the base model's weights too.
_PLAIN_INITIALISATIONS = (True, False, None, "gaussian", "eva", "orthogonal")
# PEFT names each variant `use_...` or `..._config`. These matter only in training.
_HARMLESS = ("use_dora", "use_rslora", "eva_config", "megatron_config", "runtime_config")
_OTHER_VARIANTS = ("alora_invocation_tokens", "layer_replication")


class PeftConfig(BaseModel):
    model_config = ConfigDict(frozen=True, extra="allow")

    peft_type: Literal["LORA"] = "LORA"
    peft_version: str | None = None
    r: PositiveInt
    lora_alpha: FiniteFloat
    use_rslora: bool = False
    use_dora: bool = False
    rank_pattern: dict[str, PositiveInt] | None = None
    alpha_pattern: dict[str, FiniteFloat] | None = None
    target_modules: list[str] | str | None = None
    target_parameters: list[str] | None = None
    exclude_modules: Any = None
    layers_to_transform: Any = None
    init_lora_weights: Any = True

    @classmethod
    def read(cls, folder: Path) -> "PeftConfig":
        try:
            config = cls.model_validate(read_json(path := folder / CONFIG_FILE))
        except ValidationError as error:
            raise invalid_file(path, error) from error
        for key, value in (config.model_extra or {}).items():
            is_variant = key.startswith("use_") or key.endswith("_config") or key in _OTHER_VARIANTS
            if value and is_variant and key not in _HARMLESS:
                raise StartupError(f"{path}: {key} is not supported")
        if config.init_lora_weights not in _PLAIN_INITIALISATIONS:
            raise StartupError(
                f"{path}: init_lora_weights {config.init_lora_weights} changed the base model too: "
                "save the adapter with path_initial_model_for_weight_conversion, or merge it"
            )
        return config

    def rank_of(self, module: str) -> int:
        return int(_first_match(self.rank_pattern, module, self.r))

    def scale_of(self, module: str) -> float:
        rank, alpha = (
            self.rank_of(module),
            _first_match(self.alpha_pattern, module, self.lora_alpha),
        )
        return alpha / (math.sqrt(rank) if self.use_rslora else rank)

    @property
    def single_targets(self) -> list[str]:
        """The targets that name a layer's number."""
        return [name for name in self._listed_targets if _NUMBER.search(name)]

    def targets_every_layer_of(self, module: str) -> bool:
        return any(
            module.endswith(f".{it}") and not _NUMBER.search(it) for it in self._listed_targets
        )

    @property
    def _listed_targets(self) -> list[str]:
        """Empty unless a plain list tells all that was adapted."""
        has_exceptions = self.exclude_modules or self.layers_to_transform is not None
        return (
            self.target_modules
            if isinstance(self.target_modules, list) and not has_exceptions
            else []
        )

    @property
    def reads_stacks_as_stored(self) -> bool:
        """Before 0.19, PEFT took every stack of experts for `[experts, inputs, outputs]`."""
        return tuple(map(int, regex.findall(r"\d{1,9}", self.peft_version or "")[:2])) < (0, 19)


def locate_adapter(name: str) -> Path:
    """An adapter's folder. A hub name, with an optional `@revision`, is downloaded."""
    if (folder := Path(name).expanduser()).is_dir():
        return folder.absolute()
    refuse_file(name.partition("@")[0])
    repository, _, revision = name.partition("@")
    return Repository(repository, revision or None).download([CONFIG_FILE, *WEIGHT_FILES])


def adapter_files(folder: Path) -> list[Path]:
    """Its config and its weights."""
    present = (folder / name for name in WEIGHT_FILES if (folder / name).exists())
    return list(map(require_file, [folder / CONFIG_FILE, next(present, folder / WEIGHT_FILES[0])]))


def _first_match(patterns: dict[str, Any] | None, module: str, otherwise: float) -> float:
    for pattern, value in (patterns or {}).items():
        try:
            if regex.match(rf"(.*\.)?({pattern})$", module, timeout=_PATTERN_TIMEOUT_S):
                return float(value)
        except (regex.error, TimeoutError) as error:
            raise StartupError(f"the pattern {pattern[:200]!r} is unusable: {error}") from error
    return otherwise
