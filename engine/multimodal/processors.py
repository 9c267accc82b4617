"""How each model resizes a picture into tiles, and spells it in a prompt.

A processor's fields are the keys of `preprocessor_config.json`. A `Literal` lists all that works.
"""

import math
from abc import abstractmethod
from itertools import product
from typing import Annotated, Any, ClassVar, Literal, NamedTuple, Self

from PIL.Image import Image, Resampling
from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from lockstep.engine.errors import RequestError

Size = tuple[int, int]  # width and height, as in Pillow

_for_each_channel = BeforeValidator(lambda it: [it] * 3 if isinstance(it, int | float) else it)
_MOST_ELONGATION = 200


class ImagePlan(NamedTuple):
    """What a picture of some size becomes: tiles, each a grid of tokens."""

    text: str  # which takes the place of the template's placeholder
    tiles: int
    rows: int
    columns: int


class ImageProcessor(BaseModel):
    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    placeholder: ClassVar[str]  # what a chat template writes for a picture
    image_token: ClassVar[str]  # whose embeddings the tower's features replace

    patch_size: PositiveInt
    merge_size: PositiveInt  # a token is a square of so many patches
    resample: Resampling
    rescale_factor: PositiveFloat = 1 / 255
    image_mean: Annotated[tuple[float, float, float], _for_each_channel] = (0.5,) * 3
    image_std: Annotated[tuple[PositiveFloat, PositiveFloat, PositiveFloat], _for_each_channel] = (
        0.5,
    ) * 3
    do_resize: Literal[True] = True
    do_rescale: Literal[True] = True
    do_normalize: Literal[True] = True

    @abstractmethod
    def plan(self, size: Size) -> ImagePlan: ...

    @abstractmethod
    def tiles(self, picture: Image) -> list[Image]: ...

    @property
    def token_pixels(self) -> int:
        """The side of the square that one token stands for."""
        return self.patch_size * self.merge_size


class _Edge(BaseModel, frozen=True):
    longest_edge: int = Field(gt=0, le=4096)


class Idefics3Processor(ImageProcessor):
    """Square tiles of an enlarged picture, row by row, and then the whole picture in one."""

    placeholder = image_token = "<image>"

    tile_size: PositiveInt
    resample: Resampling = Resampling.LANCZOS
    size: _Edge = _Edge(longest_edge=4 * 364)
    max_image_size: _Edge = _Edge(longest_edge=364)
    do_image_splitting: bool = True

    @model_validator(mode="after")
    def _fits_the_tower(self) -> Self:
        if self.max_image_size.longest_edge != self.tile_size:
            raise ValueError(f"max_image_size must be the tower's image_size, {self.tile_size}")
        return self

    def plan(self, size: Size) -> ImagePlan:
        side, fence = self.tile_size // self.token_pixels, "<fake_token_around_image>"
        tokens, (columns, rows) = self.image_token * side**2, self._grid(self._enlarged(size))
        text = f"{fence}<global-img>{tokens}{fence}"
        if rows * columns == 1:
            return ImagePlan(text, 1, side, side)
        lines = (
            "".join(f"{fence}<row_{row + 1}_col_{column + 1}>{tokens}" for column in range(columns))
            for row in range(rows)
        )
        return ImagePlan("\n".join([*lines, "", text]), rows * columns + 1, side, side)

    def tiles(self, picture: Image) -> list[Image]:
        picture, edge = picture.resize(self._enlarged(picture.size), self.resample), self.tile_size
        columns, rows = self._grid(picture.size)
        picture = picture.resize((columns * edge, rows * edge), self.resample)
        if rows * columns == 1:
            return [picture]
        corners = product(range(0, picture.height, edge), range(0, picture.width, edge))
        tiles = [picture.crop((left, top, left + edge, top + edge)) for top, left in corners]
        return [*tiles, picture.resize((edge, edge), self.resample)]

    def _enlarged(self, size: Size) -> Size:
        longest = self.size.longest_edge
        width, height = _with_longest_edge(size, longest)
        even_width, even_height = (max(1, edge + edge % 2) for edge in (width, height))
        return (longest, even_height) if size[0] >= size[1] else (even_width, longest)

    def _grid(self, size: Size) -> Size:
        """Its tiles across and down."""
        if not self.do_image_splitting:
            return 1, 1
        longest = math.ceil(max(size) / self.tile_size) * self.tile_size
        width, height = _with_longest_edge(size, longest)
        return max(1, -(-width // self.tile_size)), max(1, -(-height // self.tile_size))


def _with_longest_edge(size: Size, edge: int) -> Size:
    ratio = size[0] / size[1]
    return (edge, int(edge / ratio)) if ratio >= 1 else (int(edge * ratio), edge)


class _Square(BaseModel, frozen=True):
    height: PositiveInt = 224
    width: PositiveInt = 224


class Gemma3Processor(ImageProcessor):
    """The whole picture, stretched to one square tile."""

    placeholder, image_token = "<start_of_image>", "<image_soft_token>"

    tile_size: PositiveInt
    resample: Resampling = Resampling.BILINEAR
    size: _Square = _Square()
    do_pan_and_scan: Literal[False] = False

    @model_validator(mode="after")
    def _fits_the_tower(self) -> Self:
        if not self.size.height == self.size.width == self.tile_size:
            raise ValueError(f"size must be the tower's image_size, {self.tile_size}")
        return self

    def plan(self, size: Size) -> ImagePlan:
        side = self.tile_size // self.token_pixels
        tokens = self.image_token * side**2
        return ImagePlan(f"\n\n{self.placeholder}{tokens}<end_of_image>\n\n", 1, side, side)

    def tiles(self, picture: Image) -> list[Image]:
        return [picture.resize((self.tile_size, self.tile_size), self.resample)]


class QwenProcessor(ImageProcessor):
    """One tile of about the picture's own size, within bounds on its area."""

    placeholder = image_token = "<|image_pad|>"

    resample: Resampling = Resampling.BICUBIC
    image_mean: tuple[float, float, float] = (0.48145466, 0.4578275, 0.40821073)
    image_std: tuple[PositiveFloat, PositiveFloat, PositiveFloat] = (
        0.26862954,
        0.26130258,
        0.27577711,
    )
    min_pixels: PositiveInt = 56 * 56
    max_pixels: int = Field(28 * 28 * 1280, gt=0, le=2**26)
    size: dict[str, int | None] = Field({}, exclude=True, repr=False)

    @model_validator(mode="before")
    @classmethod
    def _read_size(cls, keys: dict[str, Any]) -> dict[str, Any]:
        """Its two "edges" are areas."""
        size = keys["size"] if isinstance(keys.get("size"), dict) else {}
        names = {"shortest_edge": "min_pixels", "longest_edge": "max_pixels"}
        return {new: size[old] for old, new in names.items() if size.get(old)} | keys

    @property
    def most_patches(self) -> int:
        """Rounding up a thin picture's edges may take it past the bounds."""
        area = max(self.max_pixels, 4 * self.min_pixels) // self.patch_size**2
        return area + _MOST_ELONGATION * self.merge_size**2

    def plan(self, size: Size) -> ImagePlan:
        columns, rows = self._grid(size)
        return ImagePlan(self.image_token * rows * columns, 1, rows, columns)

    def tiles(self, picture: Image) -> list[Image]:
        (columns, rows), unit = self._grid(picture.size), self.token_pixels
        return [picture.resize((columns * unit, rows * unit), self.resample)]

    def _grid(self, size: Size) -> Size:
        """Its tokens across and down."""
        (width, height), unit = size, self.token_pixels
        if max(size) > _MOST_ELONGATION * min(size):
            raise RequestError(f"it is over {_MOST_ELONGATION} times as long as it is wide")
        columns, rows = round(width / unit), round(height / unit)
        if columns * rows * unit**2 > self.max_pixels:
            excess = math.sqrt(width * height / self.max_pixels)
            columns, rows = (max(1, math.floor(edge / excess / unit)) for edge in size)
        elif columns * rows * unit**2 < self.min_pixels:
            growth = math.sqrt(self.min_pixels / (width * height))
            columns, rows = (math.ceil(edge * growth / unit) for edge in size)
        return columns, rows
