"""How a checkpoint says that it is quantised, and which of its matrices are."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

from pydantic import AliasChoices, BaseModel, Field, PositiveInt, ValidationError

from lockstep.engine.checkpoint.encodings import (
    ANY_CASE,
    WHOLE,
    Awq,
    Fp4,
    Fp8,
    Gptq,
    PackedIntegers,
    Storage,
)
from lockstep.engine.errors import StartupError, first_problem
from lockstep.engine.files import read_optional_json
from lockstep.kernels.layout import Scheme

_SEPARATE_FILES = {"quantize_config.json": "gptq", "quant_config.json": "awq"}  # of older releases
_CONFIG_KEYS = ("quantization_config", "compression_config")
_DECODER_PREFIX = re.compile(r"^.*?(?=layers\.)|^.*\.(?=lm_head$)")

_Model = TypeVar("_Model", bound=BaseModel)


@dataclass(frozen=True)
class Quantisation:
    """A published checkpoint's. Its tensors show how each matrix is stored, if they are at hand."""

    name: str
    kinds: tuple[Storage, ...]
    targets: tuple[tuple[str, ...], ...] = ()  # for each kind, if there are several
    ignored: tuple[str, ...] = ()

    @cached_property
    def scheme_of(self) -> Callable[[str], Scheme | None]:
        """What the config says of a module, to size a model whose weights are not at hand."""
        return cache(self._find_scheme)

    def _find_scheme(self, module: str) -> Scheme | None:
        name, (ignored, *targets) = _DECODER_PREFIX.sub("model.", module), self._patterns
        if ignored.search(name):
            return None
        named = [kind for kind, it in zip(self.kinds, targets, strict=False) if it.search(name)]
        pairs = zip(self.kinds, self.targets or [()], strict=True)
        general = [kind for kind, it in pairs if "layers." in name and (not it or "Linear" in it)]
        return next((kind.scheme for kind in [*named, *general]), None)

    @cached_property
    def _patterns(self) -> list[re.Pattern[str]]:
        return [
            re.compile("|".join(map(_as_regex, it)) or "(?!)")
            for it in (self.ignored, *self.targets)
        ]


def _as_regex(pattern: str) -> str:
    """A name may have wildcards, and may be of a module's parent or of only its last parts."""
    if pattern.startswith("re:"):
        try:
            return re.compile(f"^(?:{pattern.removeprefix('re:')})").pattern
        except re.error:
            return "(?!)"
    plain = re.escape(_DECODER_PREFIX.sub("", pattern)).replace(r"\*", ".*")
    return rf"(?:^|\.){plain}(?:$|\.)"


class _Exclusions(BaseModel):
    names: list[str] = Field(
        [],
        validation_alias=AliasChoices(
            "modules_to_not_convert", "ignore", "ignored_layers", "exclude_modules"
        ),
    )


class _CompressedWeights(BaseModel):
    type: Annotated[Literal["float", "int"], ANY_CASE]
    num_bits: Literal[4, 8] = 8
    symmetric: bool = True
    strategy: Literal["tensor", "channel", "group", "tensor_group", "block"] | None = None
    group_size: int | None = None
    block_structure: tuple[PositiveInt, int] | None = None
    actorder: Literal["group", "weight", "static", "dynamic"] | bool | None = None

    def storage(self, place: str) -> Storage:
        width = self.group_size or WHOLE
        if self.type == "int":
            is_reordered = self.actorder in ("group", "dynamic", True)
            keys = {"bits": self.num_bits, "group_size": width, "has_act_order": is_reordered}
            return _validate(PackedIntegers, keys | {"has_zeros": not self.symmetric}, place)
        if not self.symmetric:
            raise StartupError(f"{place}: symmetric: floats with zero points are not supported")
        if self.num_bits == 8:
            return _validate(Fp8, {"weight_block_size": self.block_structure or (1, width)}, place)
        if width not in (16, 32):
            raise StartupError(f"{place}: group_size: FP4 has groups of 16 or 32, not {width}")
        return Fp4(kind="nvfp4" if width == 16 else "mxfp4")


class _CompressedGroup(BaseModel):
    targets: tuple[str, ...] = ()
    weights: _CompressedWeights | None = None  # None if only activations were quantised


class _Sparsity(BaseModel):
    format: Literal["dense"] = "dense"


class _CompressedTensors(BaseModel):
    format: Literal[
        "float-quantized",
        "naive-quantized",
        "pack-quantized",
        "nvfp4-pack-quantized",
        "mxfp4-pack-quantized",
        "mixed-precision",
    ]
    config_groups: dict[str, _CompressedGroup] = Field(min_length=1)
    transform_config: dict[str, Any] = Field({}, max_length=0)
    sparsity_config: _Sparsity = _Sparsity()


_Algorithm = Literal["NVFP4", "W4A16_NVFP4", "FP8", "FP8_PER_CHANNEL_PER_TOKEN"]


class _ModelOptModule(BaseModel):
    quant_algo: _Algorithm
    group_size: Literal[16] | None = None


class _ModelOpt(BaseModel):
    quant_algo: Literal[_Algorithm, "MIXED_PRECISION"]
    quantized_layers: dict[str, _ModelOptModule] = {}


class _ModuleRules(BaseModel):
    """GPTQModel's settings for the modules that match a pattern. `-:` leaves them unquantised."""

    dynamic: dict[str, Any] = {}

    @property
    def overrides(self) -> list[dict[str, Any]]:
        rules = (rule for pattern, rule in self.dynamic.items() if not pattern.startswith("-:"))
        return [rule for rule in rules if isinstance(rule, dict)]


_UNIFORM: dict[str, type[Storage]] = {"awq": Awq, "gptq": Gptq, "fp8": Fp8, "fbgemm_fp8": Fp8}
_METHODS = (*_UNIFORM, "compressed-tensors", "modelopt", "mxfp4")


def read_quantisation(folder: Path, config: dict[str, Any]) -> Quantisation | None:
    path = folder / "config.json"
    stated = [(config[key], f"{path}: {key}") for key in _CONFIG_KEYS if config.get(key)]
    stated += [
        ({"quant_method": method} | settings, str(folder / name))
        for name, method in _SEPARATE_FILES.items()
        if (settings := read_optional_json(folder / name))
    ]
    modelopt = read_optional_json(path := folder / "hf_quant_config.json").get("quantization")
    if isinstance(modelopt, dict) and modelopt.get("quant_algo"):
        stated.append((modelopt | {"quant_method": "modelopt"}, str(path)))
    # The first releases of AutoGPTQ copied their settings to config.json, but not their name.
    stated.sort(key=lambda each: _method_in(each[0]) is None)
    return _parse(*stated[0]) if stated else None


def _method_in(settings: Any) -> Any:
    return settings.get("quant_method") if isinstance(settings, dict) else None


def _parse(settings: Any, place: str) -> Quantisation:
    stated = _method_in(settings)
    if (method := str(stated).lower()) not in _METHODS:
        raise StartupError(f"{place}: quant_method is {stated!r}, not one of {', '.join(_METHODS)}")
    ignored = tuple(_validate(_Exclusions, settings, place).names)
    if method in _UNIFORM:
        kind = _uniform(_UNIFORM[method], settings, place)
        return Quantisation(method.removeprefix("fbgemm_"), (kind,), ignored=ignored)
    if method == "mxfp4":
        return Quantisation(method, (Fp4(kind="mxfp4"),), ignored=ignored)
    groups = (_modelopt if method == "modelopt" else _compressed_tensors)(settings, place)
    if not groups:
        raise StartupError(f"{place}: it quantises no weights")
    kinds, targets = zip(*groups, strict=True)
    name = "+".join(sorted({kind.encoding for kind in kinds}))
    return Quantisation(name, kinds, targets, ignored)


def _uniform(kind: type[Storage], settings: dict[str, Any], place: str) -> Storage:
    parsed = _validate(kind, settings, place)
    for rule in _validate(_ModuleRules, settings, place).overrides:
        if _validate(kind, settings | rule, f"{place}: dynamic") != parsed:
            raise StartupError(
                f"{place}: dynamic: settings that differ from module to module are not supported"
            )
    return parsed


def _compressed_tensors(
    settings: dict[str, Any], place: str
) -> list[tuple[Storage, tuple[str, ...]]]:
    parsed = _validate(_CompressedTensors, settings, place)
    groups = [
        (it.weights.storage(place), it.targets)
        for it in parsed.config_groups.values()
        if it.weights
    ]
    has_integers = any(isinstance(kind, PackedIntegers) for kind, _ in groups)
    if has_integers and parsed.format not in ("pack-quantized", "mixed-precision"):
        raise StartupError(f"{place}: format: integers must be pack-quantized, not {parsed.format}")
    return groups


def _modelopt(settings: dict[str, Any], place: str) -> list[tuple[Storage, tuple[str, ...]]]:
    def storage(algorithm: str) -> Storage:
        return Fp4(kind="nvfp4") if "NVFP4" in algorithm else Fp8()

    parsed, modules = _validate(_ModelOpt, settings, place), dict[str, list[str]]()
    if parsed.quant_algo != "MIXED_PRECISION":
        return [(storage(parsed.quant_algo), ())]
    for name, module in parsed.quantized_layers.items():
        modules.setdefault(module.quant_algo, []).append(name)
    return [(storage(algorithm), tuple(names)) for algorithm, names in modules.items()]


def _validate(kind: type[_Model], settings: dict[str, Any], place: str) -> _Model:
    try:
        return kind.model_validate(
            {key: each for key, each in settings.items() if each is not None}
        )
    except ValidationError as error:
        (key, problem), first = first_problem(error), error.errors()[0]
        found = f", not {first['input']!r}" if first["type"] == "literal_error" else ""
        raise StartupError(f"{place}: {key}: {problem}{found}") from error
