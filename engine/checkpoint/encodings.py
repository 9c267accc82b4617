"""The ways in which one matrix may be stored in few bits. A literal is all that works."""

from abc import abstractmethod
from math import gcd
from typing import Annotated, Literal

from pydantic import (
    AfterValidator,
    AliasChoices,
    BaseModel,
    BeforeValidator,
    Field,
    PositiveInt,
)

from lockstep.kernels.layout import GROUP_SIZES, MXFP4, NVFP4, Encoding, Scheme

WHOLE = -1  # as a block's height or width: all of the matrix's


def _check_width(size: int) -> int:
    if size != WHOLE and (size <= 0 or size % GROUP_SIZES[0]):
        raise ValueError(f"groups of {size} are not supported, only multiples of {GROUP_SIZES[0]}")
    return size


def _check_awq_backend(backend: str) -> str:
    if backend == "llm-awq":
        raise ValueError("the layout of llm-awq is not supported")
    return backend


Width = Annotated[int, AfterValidator(_check_width)]
ANY_CASE = BeforeValidator(lambda word: str(word).lower())


class Storage(BaseModel):
    """The keys of a `quantization_config` that say what a matrix's stored numbers mean."""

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


class _Integers(Storage):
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

    bits: Literal[4] = Field(4, validation_alias=AliasChoices("bits", "w_bit"))
    version: Annotated[Literal["gemm"], ANY_CASE] = "gemm"
    format: Annotated[Literal["gemm"], ANY_CASE] = "gemm"
    checkpoint_format: Annotated[Literal["gemm"], ANY_CASE] = "gemm"
    backend: Annotated[str, AfterValidator(_check_awq_backend)] = "auto"


class _GptqMeta(BaseModel):
    quantizer: str | list[str] = ""


class Gptq(_Integers):
    desc_act: bool = False
    static_groups: bool = False
    checkpoint_format: Annotated[Literal["gptq", "gptq_v2"], ANY_CASE] = Field(
        "gptq", validation_alias=AliasChoices("checkpoint_format", "format")
    )
    is_marlin_format: Literal[False] = False
    meta: _GptqMeta = _GptqMeta()

    @property
    def is_by_gptqmodel(self) -> bool:
        return "gptqmodel" in str(self.meta.quantizer).lower()


class Fp8(Storage):
    """FP8, with a scale for a matrix, for each output or for each block. Activations stay wide."""

    weight_scale_semantics: Annotated[Literal["multiplier", "inverse"], ANY_CASE] = "multiplier"
    fmt: Annotated[Literal["e4m3", "float8_e4m3", "float8_e4m3fn", "fp8"], ANY_CASE] = Field(
        "e4m3", validation_alias=AliasChoices("fmt", "format")
    )
    # The outputs and inputs that share a scale, in a matrix that is scaled by blocks.
    block: tuple[PositiveInt, Width] = Field((128, 128), validation_alias="weight_block_size")

    @property
    def encoding(self) -> Encoding:
        return "fp8"

    @property
    def width(self) -> int:
        return self.block[1]


class PackedIntegers(_Integers):
    """compressed-tensors' `pack-quantized`."""

    has_zeros: bool = False
    has_act_order: bool = False


class Fp4(Storage):
    """E2M1 codes, in one of the two schemes that exist."""

    kind: Literal["mxfp4", "nvfp4"]

    @property
    def encoding(self) -> Encoding:
        return self.kind

    @property
    def width(self) -> int:
        return self.scheme.group_size

    @property
    def scheme(self) -> Scheme:
        return MXFP4 if self.kind == "mxfp4" else NVFP4
