"""How a checkpoint says that it is quantised. A literal is all that works."""

from abc import abstractmethod
from math import gcd
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal

from pydantic import (
    AfterValidator,
    AliasChoices,
    BaseModel,
    BeforeValidator,
    Field,
    PositiveInt,
    ValidationError,
    field_validator,
)

from lockstep.engine.checkpoint.files import read_optional_json
from lockstep.engine.errors import StartupError, first_problem
from lockstep.kernels.layout import GROUP_SIZES, Encoding, Scheme

WHOLE = -1  # as a block's height or width: all of the matrix's

_SEPARATE_FILES = {"quantize_config.json": "gptq", "quant_config.json": "awq"}  # of older releases


def _check_width(size: int) -> int:
    if size != WHOLE and (size <= 0 or size % GROUP_SIZES[0]):
        raise ValueError(f"groups of {size} are not supported, only multiples of {GROUP_SIZES[0]}")
    return size


Width = Annotated[int, AfterValidator(_check_width)]
_ANY_CASE = BeforeValidator(lambda word: str(word).lower())


class Quantisation(BaseModel):
    name: ClassVar[str]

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

    @property
    def encoding(self) -> Encoding:
        return "int4" if self.bits == 4 else "int8"

    @property
    def width(self) -> int:
        return self.group_size


class Awq(_Integers):
    name = "awq"

    bits: Literal[4] = Field(4, validation_alias=AliasChoices("bits", "w_bit"))
    version: Annotated[Literal["gemm"], _ANY_CASE] = "gemm"
    format: Annotated[Literal["gemm"], _ANY_CASE] = "gemm"
    zero_point: Literal[True] = True


class Gptq(_Integers):
    name = "gptq"

    desc_act: bool = False
    static_groups: bool = False
    checkpoint_format: Annotated[Literal["gptq", "gptq_v2"], _ANY_CASE] = Field(
        "gptq", validation_alias=AliasChoices("checkpoint_format", "format")
    )
    is_marlin_format: Literal[False] = False
    pack_dtype: Literal["int32"] = "int32"
    rotation: None = None
    dynamic: dict[str, Any] | None = None

    @field_validator("dynamic")
    @classmethod
    def _may_only_leave_modules_out(cls, rules: dict[str, Any] | None) -> None:
        if not all(pattern.startswith("-:") for pattern in rules or ()):
            raise ValueError("settings that differ from module to module are not supported")


class Fp8(Quantisation):
    """One scale for a matrix, for each output, or for each block. Activations stay as they are."""

    name = "fp8"

    fmt: Literal["e4m3"] = "e4m3"
    weight_block_size: tuple[PositiveInt, Width] | None = None

    @property
    def encoding(self) -> Encoding:
        return "fp8"

    @property
    def block(self) -> tuple[int, int] | None:
        return self.weight_block_size

    @property
    def width(self) -> int:
        return self.block[1] if self.block else WHOLE


class _CompressedWeights(BaseModel):
    type: Literal["float"]
    num_bits: Literal[8]
    symmetric: Literal[True] = True
    strategy: Literal["tensor", "channel", "block"] = "tensor"
    block_structure: tuple[PositiveInt, Width] | None = None


class _CompressedGroup(BaseModel):
    weights: _CompressedWeights


class CompressedTensors(Fp8):
    format: Literal["float-quantized", "naive-quantized"]
    config_groups: dict[str, _CompressedGroup] = Field(min_length=1)
    transform_config: dict[str, Any] | None = Field(None, max_length=0)

    @property
    def block(self) -> tuple[int, int] | None:
        """Modules with blocks of another size are refused by the shape of their scales."""
        blocks = (group.weights.block_structure for group in self.config_groups.values())
        return next(filter(None, blocks), None)


_METHODS: dict[str, type[Quantisation]] = {
    "awq": Awq,
    "gptq": Gptq,
    "fp8": Fp8,
    "fbgemm_fp8": Fp8,
    "compressed-tensors": CompressedTensors,
}


def read_quantisation(folder: Path) -> Quantisation | None:
    config = folder / "config.json"
    if settings := read_optional_json(config).get("quantization_config"):
        return _parse(settings, f"{config}: quantization_config")
    for name, method in _SEPARATE_FILES.items():
        if settings := read_optional_json(folder / name):
            return _parse({"quant_method": method} | settings, str(folder / name))
    return None


def _parse(settings: Any, place: str) -> Quantisation:
    method = settings.get("quant_method") if isinstance(settings, dict) else None
    if (kind := _METHODS.get(str(method).lower())) is None:
        raise StartupError(f"{place}: quant_method is {method!r}, not one of {', '.join(_METHODS)}")
    try:
        return kind.model_validate(settings)
    except ValidationError as error:
        (key, problem), first = first_problem(error), error.errors()[0]
        found = f", not {first['input']!r}" if first["type"] == "literal_error" else ""
        raise StartupError(f"{place}: {key}: {problem}{found}") from error
