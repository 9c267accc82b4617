"""How a checkpoint says that it is quantised. A literal is all that works."""

from abc import abstractmethod
from math import gcd
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, TypeVar

from pydantic import (
    AfterValidator,
    AliasChoices,
    BaseModel,
    BeforeValidator,
    Field,
    PositiveInt,
    ValidationError,
)

from lockstep.engine.errors import StartupError, first_problem
from lockstep.engine.files import read_optional_json
from lockstep.kernels.layout import GROUP_SIZES, Encoding, Scheme

WHOLE = -1  # as a block's height or width: all of the matrix's

_SEPARATE_FILES = {"quantize_config.json": "gptq", "quant_config.json": "awq"}  # of older releases
_CONFIG_KEYS = ("quantization_config", "compression_config")


def _check_width(size: int) -> int:
    if size != WHOLE and (size <= 0 or size % GROUP_SIZES[0]):
        raise ValueError(f"groups of {size} are not supported, only multiples of {GROUP_SIZES[0]}")
    return size


def _check_awq_backend(backend: str) -> str:
    if backend == "llm-awq":
        raise ValueError("the layout of llm-awq is not supported")
    return backend


Width = Annotated[int, AfterValidator(_check_width)]
_ANY_CASE = BeforeValidator(lambda word: str(word).lower())


class Quantisation(BaseModel):
    """A `quantization_config`: the keys that say what the stored numbers mean."""

    name: ClassVar[str]

    rotation: None = None  # GPTQModel's, which needs a transform at run time
    adapter: None = None  # GPTQModel's low-rank correction, kept in another folder

    @property
    @abstractmethod
    def encoding(self) -> Encoding: ...

    @property
    @abstractmethod
    def width(self) -> int:
        """How many inputs share a stored scale."""

    @property
    def scheme(self) -> Scheme:
        """A group wider than the kernels take is kept as several, with one scale."""
        return Scheme(self.encoding, gcd(max(self.width, 0), GROUP_SIZES[-1]))


class _Integers(Quantisation):
    bits: Literal[4, 8]
    group_size: Width = Field(128, validation_alias=AliasChoices("group_size", "q_group_size"))
    pack_dtype: Literal["int32"] = "int32"

    @property
    def encoding(self) -> Encoding:
        return "int4" if self.bits == 4 else "int8"

    @property
    def width(self) -> int:
        return self.group_size


class Awq(_Integers):
    """AWQ. Zeros are stored whatever `zero_point` says: a symmetric checkpoint's are all 8."""

    name = "awq"

    bits: Literal[4] = Field(4, validation_alias=AliasChoices("bits", "w_bit"))
    version: Annotated[Literal["gemm"], _ANY_CASE] = "gemm"
    format: Annotated[Literal["gemm"], _ANY_CASE] = "gemm"
    checkpoint_format: Annotated[Literal["gemm"], _ANY_CASE] = "gemm"
    backend: Annotated[str, AfterValidator(_check_awq_backend)] = "auto"


class _GptqMeta(BaseModel):
    quantizer: str | list[str] = ""


class Gptq(_Integers):
    name = "gptq"

    desc_act: bool = False
    static_groups: bool = False
    checkpoint_format: Annotated[Literal["gptq", "gptq_v2"], _ANY_CASE] = Field(
        "gptq", validation_alias=AliasChoices("checkpoint_format", "format")
    )
    is_marlin_format: Literal[False] = False
    meta: _GptqMeta = _GptqMeta()

    @property
    def is_by_gptqmodel(self) -> bool:
        return "gptqmodel" in str(self.meta.quantizer).lower()


class Floats(Quantisation):
    """FP8, with a scale for a matrix, for each output or for each block. Activations stay wide."""

    name = "fp8"

    weight_scale_semantics: Annotated[Literal["multiplier", "inverse"], _ANY_CASE] = "multiplier"

    @property
    @abstractmethod
    def block(self) -> tuple[int, int] | None:
        """The outputs and inputs that share a scale, in a matrix that is scaled by blocks."""

    @property
    def encoding(self) -> Encoding:
        return "fp8"

    @property
    def width(self) -> int:
        return self.block[1] if self.block else WHOLE


class Fp8(Floats):
    fmt: Annotated[Literal["e4m3", "float8_e4m3", "float8_e4m3fn", "fp8"], _ANY_CASE] = Field(
        "e4m3", validation_alias=AliasChoices("fmt", "format")
    )
    weight_block_size: tuple[PositiveInt, Width] = (128, 128)

    @property
    def block(self) -> tuple[int, int]:
        return self.weight_block_size


class _CompressedWeights(BaseModel):
    type: Annotated[Literal["float"], _ANY_CASE]
    num_bits: Literal[8] = 8
    symmetric: Literal[True] = True
    strategy: Literal["tensor", "channel", "group", "block"] | None = None
    group_size: Width | None = None
    block_structure: tuple[PositiveInt, Width] | None = None

    @property
    def block(self) -> tuple[int, int] | None:
        return self.block_structure or ((1, self.group_size) if self.group_size else None)


class _CompressedGroup(BaseModel):
    weights: _CompressedWeights | None = None  # None if only activations were quantised


class _Sparsity(BaseModel):
    format: Literal["dense"] = "dense"


class CompressedTensors(Floats):
    format: Literal["float-quantized", "naive-quantized"]
    config_groups: dict[str, _CompressedGroup] = Field(min_length=1)
    transform_config: dict[str, Any] = Field({}, max_length=0)
    sparsity_config: _Sparsity = _Sparsity()

    @property
    def block(self) -> tuple[int, int] | None:
        """Modules with blocks of another size are refused by the shape of their scales."""
        blocks = (group.weights.block for group in self.config_groups.values() if group.weights)
        return next(filter(None, blocks), None)


class _ModuleRules(BaseModel):
    """GPTQModel's settings for the modules that match a pattern. `-:` leaves them unquantised."""

    dynamic: dict[str, Any] = {}

    @property
    def overrides(self) -> list[dict[str, Any]]:
        rules = (rule for pattern, rule in self.dynamic.items() if not pattern.startswith("-:"))
        return [rule for rule in rules if isinstance(rule, dict)]


_Model = TypeVar("_Model", bound=BaseModel)

_METHODS: dict[str, type[Quantisation]] = {
    "awq": Awq,
    "gptq": Gptq,
    "fp8": Fp8,
    "fbgemm_fp8": Fp8,
    "compressed-tensors": CompressedTensors,
}


def read_quantisation(folder: Path) -> Quantisation | None:
    config = read_optional_json(path := folder / "config.json")
    stated = [(config[key], f"{path}: {key}") for key in _CONFIG_KEYS if config.get(key)]
    stated += [
        ({"quant_method": method} | settings, str(folder / name))
        for name, method in _SEPARATE_FILES.items()
        if (settings := read_optional_json(folder / name))
    ]
    # The first releases of AutoGPTQ copied their settings to config.json, but not their name.
    stated.sort(key=lambda each: _method_in(each[0]) is None)
    return _parse(*stated[0]) if stated else None


def _method_in(settings: Any) -> Any:
    return settings.get("quant_method") if isinstance(settings, dict) else None


def _parse(settings: Any, place: str) -> Quantisation:
    method = _method_in(settings)
    if (kind := _METHODS.get(str(method).lower())) is None:
        raise StartupError(f"{place}: quant_method is {method!r}, not one of {', '.join(_METHODS)}")
    parsed = _validate(kind, settings, place)
    for rule in _validate(_ModuleRules, settings, place).overrides:
        if _validate(kind, settings | rule, f"{place}: dynamic") != parsed:
            raise StartupError(
                f"{place}: dynamic: settings that differ from module to module are not supported"
            )
    return parsed


def _validate(kind: type[_Model], settings: dict[str, Any], place: str) -> _Model:
    try:
        return kind.model_validate(
            {key: each for key, each in settings.items() if each is not None}
        )
    except ValidationError as error:
        (key, problem), first = first_problem(error), error.errors()[0]
        found = f", not {first['input']!r}" if first["type"] == "literal_error" else ""
        raise StartupError(f"{place}: {key}: {problem}{found}") from error
